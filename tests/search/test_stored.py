"""What each release wrote must keep opening. The folders under stored/ are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

import cls_core
from cls_core.config.files import load_config
from cls_core.train import train
from tests.tiny import ROOT, command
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
    assert Study("space").conclusion().confirmed


def test_a_study_can_be_extended(without_ray):
    before = {number: trial.outcome for number, trial in Study("space").trials.items()}
    result = search("space.yaml", trials=len(before) + 1)
    assert [trial.outcome for trial in result.trials[:-1]] == list(before.values())
    assert [name for name in without_ray.started if "seed" not in name] == [f"trial {len(before)}"]
