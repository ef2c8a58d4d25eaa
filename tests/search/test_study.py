"""The study's rules, with real training and a real record but no Ray."""

import csv
import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import cls_core
from cls_core.prediction.predictor import Predictor
from cls_core.runtime import files
from cls_core.runtime.errors import InputError, WorkFailed
from cls_core.tasks.heads import KernelHead
from cls_core.training.loop import Trainer
from tests.tiny import command, write_texts
from tune.execution import errands
from tune.execution.coordinator import Coordinator
from tune.reporting.tables import latency_front
from tune.retrain import retrain
from tune.search import search
from tune.study.record import Study, study_lock

pytestmark = pytest.mark.usefixtures("without_ray")
STUDY = Path("mlruns/studies/space")


def test_extending_adds_only_the_missing_trials(write_space, without_ray, monkeypatch):
    first = search(write_space(), trials=3)
    second = search("space.yaml", trials=7)
    assert second.trials[:3] == first.trials and without_ray.started == [f"trial {n}" for n in range(7)]
    assert len({json.dumps(trial.point) for trial in second.trials}) == 7
    monkeypatch.setattr(without_ray, "session", None)
    assert search("space.yaml", trials=7).summary == second.summary


def test_weak_trials_are_pruned_but_never_base_and_few_models_stay(write_space):
    space = {"train.head_lr": {"low": 1e-3, "high": 1e-1, "log": True}}
    base = {"train.head_lr": 0, "train.epochs": 5, "model.head_init": "random", "train.metric": "loss"}
    result = search(write_space(space, base), trials=10)
    states = [trial.state for trial in result.trials]
    assert states[0] == "complete" and "pruned" in states and result.trials[0].point == {"train.head_lr": 0}
    assert result.winner.score == min(trial.score for trial in result.trials if trial.state == "complete")
    assert len({path.stat().st_ino for path in STUDY.rglob("*.safetensors")}) == 3


def test_a_small_space_is_exhausted_and_equal_lengths_are_one(write_space):
    result = search(write_space({"data.max_len": [8, 64, 128], "model.pooling": ["mean", "cls"]}), trials=9)
    assert len(result.trials) == 4 and "The space is exhausted" in result.summary


def test_backbones_are_searched_each_with_its_tokenizer(write_space, encoder):
    result = search(write_space({"model.name": [encoder(), encoder("roberta"), encoder("modernbert")]}), trials=3)
    assert len({trial.config.model.name for trial in result.trials if trial.score is not None}) == 3


def test_without_a_space_it_is_one_run(write_space):
    assert [trial.state for trial in search(write_space({})).trials] == ["complete"]


@pytest.mark.parametrize("kind", ["pair", "multi_label", "regression", "graph"])
def test_every_task_is_searched_confirmed_and_retrained(kind, text_run, graph_run, texts):
    base = graph_run if kind == "graph" else {**text_run, "data.path": str(texts(kind))}
    space, settings = {"train.lr": {"low": 1e-3, "high": 3e-2}}, {"confirm": {"seeds": 2}, "pruner": "none"}
    Path("space.yaml").write_text(json.dumps({"base": base, "space": space, "search": settings}))
    result = search("space.yaml", trials=2)
    (again,) = retrain("space", exact=True).models
    assert all(run.state == "complete" for run in Study("space").runs.values())
    assert again.metrics["dev"] == result.winner.best.metrics and again.metrics["test"] == pytest.approx(result.test)


def test_test_data_is_scored_once_and_steers_nothing(write_space, text_run, monkeypatch):
    scored, outcomes = [], Predictor.outcomes
    monkeypatch.setattr(
        Predictor, "outcomes", lambda self, rows, kind: scored.append(len(rows)) or outcomes(self, rows, kind)
    )
    test = shutil.copytree(text_run["data.path"], "data") + "/test.csv"
    Path(test).write_text("text,label\nnever seen before,bird\n")
    first, second = search(write_space(), trials=5), search("space.yaml", trials=5, data="data")
    search("space.yaml", trials=5, data="data")
    assert [(t.point, t.best) for t in first.trials] == [(t.point, t.best) for t in second.trials]
    assert scored.count(1) == 1 + (not second.winner.is_base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base": {"train.epochs": 3}}, "train.epochs was 2, now 3"),
        ({"space": {"train.lr": [1e-3, 1e-2]}}, "model.pooling is no longer searched"),
        ({"base": {"data.test": "other.csv"}}, "the test data changed"),
    ],
)
def test_another_definition_is_refused_untouched(write_space, change, message):
    search(write_space(), trials=1)
    before = files.read_folder(STUDY)
    Path("other.csv").write_text("text,label\napple,fruit\n")
    with pytest.raises(InputError, match=f"{message}.*name=NAME"):
        search(write_space(**change), trials=2)
    assert files.read_folder(STUDY) == before


def test_a_widened_range_continues(write_space):
    search(write_space({"train.lr": {"low": 1e-3, "high": 1e-2}}, startup_trials=1), trials=3)
    result = search(write_space({"train.lr": {"low": 1e-4, "high": 1e-1}}, startup_trials=1), trials=5)
    assert [trial.score is not None for trial in result.trials] == [True] * 5


def test_a_second_driver_is_refused(write_space):
    with study_lock("space"), pytest.raises(InputError, match="Another search is running"):
        search(write_space())


def test_a_full_disk_keeps_the_study_and_the_best_model(write_space, monkeypatch):
    first = search(write_space(pruner="none"), trials=1)
    before = files.read_folder(first.model_dir)

    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files.os, "fsync", full)
        search("space.yaml", trials=3)
    assert files.read_folder(first.model_dir) == before
    assert [trial.state for trial in search("space.yaml", trials=3).trials] == ["complete"] * 3


def test_a_time_budget_ends_with_a_winner(write_space, without_ray, monkeypatch):
    # A clock that advances ten seconds with each job.
    without_ray.at_once, without_ray.clock = 1, lambda: 10.0 * len(without_ray.started)
    result = search(write_space(time_budget="45s", confirm=True), trials=50)
    assert 4 <= len(without_ray.started) <= 6 and result.test and "time budget allows no more" in result.summary


def test_a_dead_worker_is_retried_a_bounded_number_of_times(write_space, without_ray):
    once = iter(["killed for memory"])
    without_ray.before_step = lambda run: "killed" if run.number == 1 else next(once, None) if run.number else None
    trials = search(write_space(pruner="none"), trials=3).trials
    assert [without_ray.started.count(trial.name) for trial in trials] == [1, 3, 2]
    assert trials[1].state == "failed" and "died 3 times" in trials[1].outcome.reason
    assert (trials[2].outcome.resolved.batch_size, trials[2].outcome.resolved.grad_accum) == (8, 2)


def fail_with(monkeypatch, error, when):
    step = Trainer.train_step

    def failing(self):
        if when(self.config):
            raise error
        return step(self)

    monkeypatch.setattr(Trainer, "train_step", failing)


def test_errors_and_divergence_fail_only_their_trial(write_space, without_ray, monkeypatch):
    fail_with(monkeypatch, KeyError("=boom"), lambda config: config.train.lr == 1)
    result = search(write_space({"train.lr": [1, 1e30]}), trials=3)
    assert result.winner.number == 0 and len(without_ray.started) == 3
    assert "KeyError: '=boom'" in result.summary and "The loss became nan" in result.summary
    assert command("tune.results", "--csv", "table.csv") == 0
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert list(rows[0])[:3] == ["trial", "state", "score"] and float(rows[0]["score"]) == result.winner.score
    assert [(row["state"], row["score"]) for row in rows[1:]] == [("failed", "")] * 2


def test_the_sampler_is_steered_away_from_out_of_memory(write_space, monkeypatch):
    fail_with(monkeypatch, torch.OutOfMemoryError("out of memory"), lambda config: config.model.dropout > 0.2)
    monkeypatch.setattr("gc.collect", lambda: None)
    base = {"train.batch_size": 1, "train.max_steps": 1}
    trials = search(write_space({"model.dropout": {"low": 0, "high": 0.8}}, base, startup_trials=6), trials=26).trials
    # Blind draws would fail 12 of the last 16.
    assert sum(trial.state == "failed" for trial in trials[10:]) <= 6


def test_when_the_first_trials_all_fail_it_stops_with_the_cause(write_space, without_ray, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        fail_with(patch, RuntimeError("no driver"), lambda config: True)
        assert command("tune.search", "--space", write_space(), "--trials", 30) == 1
    assert "no driver" in capsys.readouterr().err and len(without_ray.started) == 4
    assert search("space.yaml", trials=1).winner.state == "complete"


def test_latency_gives_a_front_or_the_best_under_a_limit(write_space, monkeypatch):
    monkeypatch.setattr(errands, "measure_latency", lambda config, *_: float(len(config.model.layers or [0, 1])))
    space = {"model.layers": [1, 2], "train.lr": {"low": 1e-3, "high": 1e-2}}
    search(write_space(space, latency=True, startup_trials=2), trials=6)
    study = Study("space")
    front = latency_front(study)
    assert front[0].latency_ms == 1 and front[-1].score == study.ranked()[0].score
    limited = search(write_space(space, latency={"limit_ms": 1.5}), trials=3, name="limited")
    assert [trial.latency_ms for trial in limited.trials] == [2, 1, 1] and limited.winner.number
    with pytest.raises(WorkFailed, match="No model tried meets the latency limit"):
        search(write_space(space, latency={"limit_ms": 0.5}), trials=3, name="hopeless")


def test_retrain_on_several_seeds_and_with_dev_folded_in(write_space, capsys):
    winner = search(write_space(), trials=2).winner
    assert command("tune.retrain", "space", "--seeds", 2, "--out", "seeds") == 0
    assert capsys.readouterr().out.count(f"{winner.score:.4f}") >= 2
    assert cls_core.load("seeds/seed-1").config.train.seed == 1
    (folded,) = retrain("space", fold_dev=True).models
    assert folded.metrics["best_step"] == round(winner.best.epoch * 5) and "dev" not in folded.metrics
    assert retrain("space", overrides={"train.epochs": 3}).models[0].metrics["history"][0]["total_steps"] == 9


def test_no_file_of_a_study_is_renamed_while_it_is_open(write_space, without_ray, monkeypatch):
    """Windows refuses that."""
    renamed, rename = [], Path.replace

    def checked(path, target):
        renamed.append(Path(target).name)
        assert str(path.resolve()) not in [file.path for file in psutil.Process().open_files()]
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", checked)
    search(write_space(), trials=1)
    assert "study.db" in renamed


def test_the_driver_scores_test_itself_where_the_worker_for_that_dies(write_space, without_ray, monkeypatch):
    expected, on_report, died = search(write_space(), trials=2, name="sound"), Coordinator.on_report, []

    def dies(coordinator, ticket, report):
        if ticket in coordinator.errands:
            return died.append(ticket) or coordinator.on_death(ticket, "killed", False)
        return on_report(coordinator, ticket, report)

    monkeypatch.setattr(Coordinator, "on_report", dies)
    result = search("space.yaml", trials=2)
    assert died and (result.test, result.base_test) == (expected.test, expected.base_test)


def test_latency_counts_the_kernel_head(write_space, monkeypatch):
    anchors, forward = set(), KernelHead.forward
    monkeypatch.setattr(
        KernelHead,
        "forward",
        lambda self, rows: (len(rows) == 1 and anchors.add(len(self.anchors))) or forward(self, rows),
    )
    trials = search(write_space({"model.head": ["linear", "kernel"]}, latency=True), trials=2).trials
    assert anchors == {48} and trials[0].latency_ms != trials[1].latency_ms


def test_the_memory_estimate_counts_the_kernel_head(write_space, capsys):
    data = write_texts(Path("large"), sizes=(10_000, 30, 30))
    assert (
        command("tune.search", "--space", write_space(base={"model.head": "kernel"}), "--data", data, "--dry-run") == 0
    )
    # Its matrix alone is 0.8 GB, beside the libraries' 0.8.
    assert float(re.search(r"([\d.]+) GB for each trial", capsys.readouterr().out)[1]) > 1.6


def test_predictions_are_stored_under_a_numpy_that_takes_every_keyword_for_an_array(write_space, monkeypatch):
    """As 2.0 and 2.1 do."""
    save = np.savez_compressed
    monkeypatch.setattr(
        np,
        "savez_compressed",
        lambda file, **arrays: save(file, **{k.replace("allow_pickle", "allow"): v for k, v in arrays.items()}),
    )
    assert search(write_space(), trials=1).test
