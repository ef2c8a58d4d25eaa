"""A verdict compares like with like, and a finished model is never given up for an unfinished one."""

from pathlib import Path

import pytest

from cls_core import load
from cls_core.runtime.errors import WorkFailed
from cls_core.runtime.files import read_folder
from cls_core.tasks.saved_model import read_metrics
from cls_core.train import train
from cls_core.training.loop import Trainer
from tests.tiny import command, write_texts
from tune.search import search

# Base learns slowly, so any trial beats it on the same rows, and loses to it on far fewer.
SLOW = {"model.head_init": "random", "train.lr": 0.0, "train.head_lr": 0.003, "train.epochs": 3, "train.metric": "loss"}
SPACE = {"train.head_lr": {"low": 0.01, "high": 0.011}}


@pytest.fixture
def sampled():
    return {**SLOW, "data.path": str(write_texts(Path("large"), sizes=(600, 200, 200))), "data.sample_rows": 50}


def kills_finals_but_bases(run):
    return "killed" if run.name.startswith("final") and "trial 0" not in run.name else None


def test_a_winner_whose_final_run_dies_is_not_called_a_loss_and_is_trained_next_time(write_space, without_ray, sampled):
    without_ray.before_step = kills_finals_but_bases
    result = search(write_space(SPACE, sampled, pruner="none"), trials=2)
    assert "a loss" not in result.verdict and read_metrics(result.model_dir)["rows"]["train"] == 600
    without_ray.before_step = lambda run: None
    again = search("space.yaml", trials=2)
    assert again.winner.number == 1 and "a real gain" in again.verdict


def test_a_winner_without_its_refit_is_compared_with_base_without_its_own(write_space, without_ray):
    (write_texts(Path("data"), sizes=(300, 1, 100)) / "dev.csv").unlink()
    base = {**SLOW, "data.path": "data"}
    unrefitted = search(write_space(SPACE, base, pruner="none", refit=False), trials=2, name="unrefitted")
    without_ray.before_step = kills_finals_but_bases
    result = search(write_space(SPACE, base, pruner="none"), trials=2)
    assert (result.test, result.base_test) == (unrefitted.test, unrefitted.base_test)


def test_an_extension_whose_refit_dies_leaves_the_earlier_model(write_space, in_process, sampled):
    first = search(write_space(SPACE, sampled, pruner="none"), trials=1)
    before, in_process.before_step = read_folder(first.model_dir), kills_finals_but_bases
    second = search("space.yaml", trials=2)
    assert read_folder(second.model_dir) == before and second.model_uri == first.model_uri


def test_a_limit_in_steps_grows_with_the_rows(write_space, without_ray, sampled):
    result = search(write_space(SPACE, {**sampled, "train.max_steps": 8, "train.patience": None}), trials=1)
    assert read_metrics(result.model_dir)["best_step"] == 8 * 600 // 50


def test_a_search_whose_trials_all_fail_after_a_screen_fails(write_space, without_ray, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda _: 1 / 0)
    with pytest.raises(WorkFailed, match="ZeroDivisionError"):
        search(write_space(screen=True), trials=10)
    assert command("cls_core.predict", "mlruns/studies/space/model", "--text", "owl") == 0


def test_a_refit_keeps_the_offsets_that_were_fitted_on_dev_and_other_data_does_not(write_space, without_ray):
    (write_texts(Path("data"), sizes=(300, 1, 100)) / "dev.csv").unlink()
    result = search(write_space(SPACE, {"data.path": "data", "train.metric": "macro_f1"}, confirm=False), trials=2)
    fitted = result.winner.outcome.calibration.offsets
    assert result.best_config.data.fold_dev and any(fitted) and load(result.model_dir).calibration.offsets == fitted
    other = train(result.model_dir.parent / "best_config.yaml", data=write_texts(Path("other")))
    assert other.config.train.offsets is None and load(other.folder).calibration.offsets != fitted
