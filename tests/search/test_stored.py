"""What each release wrote must keep opening. The folders under stored/ are never rewritten."""

import json
import re
import shutil
from pathlib import Path

import pytest

import cls_core
from cls_core.config.files import load_config
from cls_core.train import train
from tests.tiny import ROOT, command
from tune.planning import search_file
from tune.retrain import retrain
from tune.search import search
from tune.study.record import Study

STUDY = Path("mlruns/studies/space")


@pytest.fixture(autouse=True, params=sorted(ROOT.glob("tests/stored/v*")), ids=lambda path: path.name)
def _in_a_copy(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize(
    ("model", "data", "saved"),
    [(STUDY / "model", "data/test.csv", "text_predictions.jsonl"), ("graph_model", "graph", "graph_predictions.jsonl")],
)
def test_a_model_predicts_as_it_did(model, data, saved, capsys):
    assert command("cls_core.predict", model, data) == 0
    expected = json_lines(Path(saved).read_text())
    assert expected and json_lines(capsys.readouterr().out) == [pytest.approx(row, abs=1e-4) for row in expected]


def test_a_config_still_trains():
    stored = cls_core.load(STUDY / "model").config
    assert load_config(STUDY / "best_config.yaml") == stored
    trained = train(STUDY / "best_config.yaml", data="data", overrides={"model.name": "./encoder"})
    assert cls_core.load(trained.folder).config.train == stored.train


def test_a_study_shows_its_results():
    assert command("tune.results", "space", "--csv", "now.csv") == 0
    assert Path("now.csv").read_text().splitlines() == Path("trials.csv").read_text().splitlines()
    assert any(Study("space").conclusion().choice.rounds.values())


def test_a_study_can_be_extended(without_ray):
    before = [trial.outcome for trial in Study("space").trials]
    result = search("space.yaml", trials=len(before) + 1)
    assert [trial.outcome for trial in result.trials[:-1]] == before
    assert [name for name in without_ray.started if re.fullmatch(r"trial \d+", name)] == [f"trial {len(before)}"]


def test_a_finished_study_stays_finished(without_ray):
    verdict = Study("space").conclusion()
    assert search("space.yaml").test == verdict.test and not without_ray.started
    assert Study("space").conclusion() == verdict


def test_a_study_retrains_where_it_is_now(without_ray):
    retrained = retrain("space", exact=True)
    (model,) = retrained.models
    assert Path(model.config.data.path) == Path("data").resolve() and retrained.same_dev
    # Before format 3, the loss was that of the uncalibrated logits.
    stored = {**Study("space").conclusion().test, "loss": model.metrics["test"]["loss"]}
    assert model.metrics["test"] == pytest.approx(stored, abs=0.01)


def test_a_study_keeps_the_shipped_space_that_it_began_with(without_ray, monkeypatch):
    keys = Study("space").space.keys
    Path("space.yaml").write_text("base: {data: {path: data}, train: {epochs: 9}}\nspace: {model.dropout: [0, 0.5]}")
    monkeypatch.setattr(search_file, "SHIPPED_SPACES", Path.cwd())
    result = search("space.yaml", trials=6)
    assert len(result.trials) == 6 and Study("space").space.keys == keys
