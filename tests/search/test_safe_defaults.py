"""Under default settings a search gives no false gain, loses no file and leaks no text."""

import json
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

import cls_core
from cls_core.config.files import load_config
from cls_core.runtime.errors import InputError, WorkFailed
from cls_core.runtime.files import read_folder
from cls_core.training.loop import Trainer
from tests.tiny import command, write_texts
from tune.retrain import retrain
from tune.search import search

STUDY = Path("mlruns/studies/space")
SLOW_START = {"model.head_init": "random", "train.epochs": 6, "train.head_lr": 0.03, "train.patience": None}
UNTRAINED = {**SLOW_START, "train.lr": 0, "train.head_lr": 0, "train.metric": "loss"}


def test_a_cut_run_is_neither_a_yardstick_nor_a_recipe(write_space, without_ray):
    write_space({"train.lr": {"low": 2.997e-3, "high": 3.003e-3}}, SLOW_START, confirm=True, pruner="none")
    cut = search("space.yaml", trials=3, overrides={"search.time_budget": 1e-3})
    assert cls_core.load(cut.model_dir).predict(["apple"]) and cut.best_config.train.stop_step is None
    assert retrain("space", trial=0).models[0].metrics["history"][-1]["step"] == 18
    result = search("space.yaml", trials=3, overrides={"search.time_budget": "10m"})
    assert result.trials[0].outcome.history[-1].step == 18 and "a real gain" not in result.verdict


def test_classes_with_too_few_rows_to_judge_are_named(write_space, without_ray):
    data = write_texts(Path("data"))
    (data / "test.csv").unlink()
    for name, rows in (("train.csv", "never seen,rare\nseen before,rare\n"), ("dev.csv", "never before,rare\n")):
        (data / name).write_text((data / name).read_text() + rows)
    result = search(write_space(base={"data.path": "data", "train.metric": "macro_f1"}), trials=2)
    assert "too few dev rows to judge: rare (1)" in result.summary


def test_folding_dev_in_keeps_the_number_of_epochs(write_space, without_ray):
    winner = search(write_space(base=SLOW_START), trials=1).winner
    (folded,) = retrain("space", fold_dev=True).models
    # 48 rows are three batches, and 78 are five.
    assert folded.metrics["best_step"] == round(5 * winner.best.epoch)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.seed": [1, 2]}, "cannot be searched"),
        ({"train.temperature": {"low": 0.5, "high": 2}}, "cannot be searched"),
    ],
)
def test_luck_and_fitted_values_cannot_be_searched(write_space, without_ray, space, message):
    with pytest.raises(InputError, match=message):
        search(write_space(space), trials=2)


def test_the_inside_of_a_range_is_checked(graph_run, without_ray):
    space = {"model.hidden_size": {"low": 16, "high": 128}}
    Path("space.yaml").write_text(json.dumps({"base": graph_run, "space": space}))
    with pytest.raises(InputError, match="does not divide model.hidden_size 17"):
        search("space.yaml", trials=1)


def test_the_best_config_holds_what_was_asked(write_space, without_ray):
    search(write_space(base={"train.device": "auto", "train.precision": "auto"}), trials=1)
    asked = load_config(STUDY / "best_config.yaml").train
    assert (asked.device, asked.precision, asked.threads) == ("auto", "auto", None)
    assert load_config(STUDY / "exact_config.yaml").train.device == "cpu"


def fail(monkeypatch):
    def broken(self):
        raise KeyError("boom")

    monkeypatch.setattr(Trainer, "train_step", broken)


def test_repeating_a_failed_study_keeps_the_other_files(write_space, without_ray, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(WorkFailed):
        fail(patch)
        search(write_space(), trials=2)
    (model,) = retrain("space", trial=0).models
    (STUDY / "notes.txt").write_text("mine")
    search("space.yaml", trials=2)
    assert (STUDY / "notes.txt").read_text() == "mine" and cls_core.load(model.folder)


def test_a_failed_trials_traceback_is_kept(write_space, without_ray, monkeypatch, capsys):
    fail(monkeypatch)
    assert command("tune.search", "--space", write_space(), "--trials", 1) == 1
    assert any(b"in broken" in content for content in read_folder(STUDY).values())
    assert "failures" in capsys.readouterr().err


def test_the_winner_stays_until_an_extension_has_ended(write_space, without_ray):
    def interrupt(run):
        if run.number == 7:
            raise KeyboardInterrupt

    def space(highest):
        return write_space({"train.head_lr": {"low": 1e-5, "high": highest}}, UNTRAINED, confirm=True, pruner="none")

    first = search(space(2e-5), trials=2)
    before, without_ray.before_step = read_folder(first.model_dir), interrupt
    with pytest.raises(KeyboardInterrupt):
        search(space(0.05), trials=8)
    assert read_folder(first.model_dir) == before
    without_ray.before_step = lambda run: None
    assert search("space.yaml", trials=8).winner.number > 1


def files_of(folder):
    return {name: content for name, content in read_folder(folder).items() if not name.endswith(".lock")}


def test_a_working_folder_can_be_copied_and_moved(write_space, in_process, monkeypatch, tmp_path):
    first, copy, moved = (tmp_path / name for name in ("first", "copy", "moved"))
    write_texts(first / "data")
    monkeypatch.chdir(first)
    write_space({"train.head_lr": {"low": 0.01, "high": 0.05}}, {**UNTRAINED, "data.path": "data"})
    search("space.yaml", trials=1)
    before = files_of(first)
    monkeypatch.chdir(shutil.copytree(first, copy))
    assert search("space.yaml", trials=2).winner.number == 1
    assert files_of(first) == before

    shutil.rmtree(first)
    monkeypatch.chdir(copy.rename(moved))
    assert Path(retrain("space").models[0].config.data.path) == moved / "data"
    assert Path(load_config(STUDY / "best_config.yaml").data.path) == moved / "data"
    client = MlflowClient(f"sqlite:///{moved / 'mlflow.db'}")
    model = client.get_logged_model(search("space.yaml", trials=2).model_uri.removeprefix("models:/"))
    assert (Path(model.artifact_location) / "MLmodel").is_file() and Path(model.artifact_location).is_relative_to(moved)


def test_the_report_that_mlflow_gets_quotes_no_text(write_space, in_process, texts):
    search(write_space(base=UNTRAINED), trials=1)
    (sent,) = [path.read_text() for path in Path("mlruns").glob("*/*/artifacts/report.html")]
    local, rows = (STUDY / "report.html").read_text(), (texts() / "dev.csv").read_text().splitlines()[1:]
    quoted = [text for text in (row.partition(",")[0] for row in rows) if text in local]
    assert quoted and "Leaderboard" in sent and not any(text in sent for text in quoted)


def test_a_deleted_experiment_stays_deleted(write_space, in_process):
    search(write_space(), trials=1)
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    client.delete_experiment(client.get_experiment_by_name("space").experiment_id)
    assert search("space.yaml", trials=1, name="later").model_uri
    assert client.get_experiment_by_name("space").lifecycle_stage == "deleted"
