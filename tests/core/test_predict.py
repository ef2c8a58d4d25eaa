import csv
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import cls_core
from cls_core.prediction import predictor
from cls_core.runtime.errors import InputError
from cls_core.train import train
from tests.tiny import command, write_texts

TEXTS = ["apple pear", "", "the saw, a drill", "owl crow"]


@pytest.fixture(scope="module")
def model(text_run, tmp_path_factory):
    """Its encoder is deleted after training, and two of its labels look like formulas."""
    folder = tmp_path_factory.mktemp("predict")
    data = write_texts(folder / "data", names={"fruit": "=1+1", "tool": "@cmd"})
    encoder = shutil.copytree(text_run["model.name"], folder / "encoder")
    trained = train(data=data, out=folder / "model", overrides={**text_run, "model.name": encoder})
    shutil.rmtree(encoder)
    return trained.folder


def assert_printed(capsys, expected):
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert printed == [pytest.approx(prediction, abs=1e-5) for prediction in expected]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", 'id,text\n1,apple pear\n2,\n3,"the saw, a drill"\n4,owl crow\n'),
        ("one-column.csv", 'text\napple pear\n\n"the saw, a drill"\nowl crow\n'),
        ("lines.txt", "\n".join(TEXTS) + "\n"),
        ("rows.jsonl", "".join(json.dumps({"text": text or None}) + "\n" for text in TEXTS)),
    ],
)
def test_no_row_is_dropped_or_moved(model, name, content, capsys, monkeypatch):
    expected = cls_core.load(model).predict(TEXTS)
    assert expected[1] == {"label": None, "score": None}
    monkeypatch.setattr(predictor, "BLOCK_ROWS", 3)
    Path(name).write_text(content)
    assert command("cls_core.predict", model, name) == 0
    assert_printed(capsys, expected)
    if name != "one-column.csv":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        assert command("cls_core.predict", model, "-") == 0
        assert_printed(capsys, expected)


def test_a_file_is_read_only_as_far_as_it_is_predicted(model, monkeypatch):
    monkeypatch.setattr(predictor, "BLOCK_ROWS", 10)
    Path("rows.csv").write_text("id,text\n" + "1,apple\n" * 5000 + "a,broken,row\n")
    predictions = cls_core.load(model).predict_file("rows.csv")
    assert next(predictions)["label"] is not None


def test_top_k_is_sorted_and_calibrated(model, capsys):
    assert command("cls_core.predict", model, "--text", "apple", "--top-k", 3) == 0
    prediction, loaded = json.loads(capsys.readouterr().out), cls_core.load(model)
    assert prediction["top"][0] == {"label": prediction["label"], "score": prediction["score"]}
    logits = np.sort(loaded.logits(loaded.task.as_inputs(None, ["apple"], loaded.columns))[0])[::-1]
    weights = np.exp(logits / loaded.calibration.temperature)
    assert loaded.calibration.temperature != 1
    assert [entry["score"] for entry in prediction["top"]] == pytest.approx(weights / weights.sum(), abs=1e-5)


def test_csv_output_holds_no_formula(model):
    source = model.parent / "data/train.csv"
    assert command("cls_core.predict", model, source, "--out", "out.csv") == 0
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert len(rows) == 48 and {row["label"] for row in rows} == {"'=1+1", "'@cmd", "bird"}


def test_the_input_is_never_overwritten(model):
    Path("rows.csv").write_text("text\napple\n")
    assert command("cls_core.predict", model, "rows.csv", "--out", "rows.csv") == 2
    assert Path("rows.csv").read_text() == "text\napple\n"


def test_evaluate_prints_classes_and_confusions(model, capsys):
    assert command("cls_core.evaluate", model, model.parent / "data/test.csv") == 0
    printed = capsys.readouterr().out
    accuracy = json.loads((model / "metrics.json").read_text())["test"]["accuracy"]
    assert f"accuracy {accuracy:.4f}" in printed and "precision" in printed and "Confusion matrix" in printed


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "cut", "model.safetensors is damaged"),
        ("clstune.json", "{", "clstune.json is damaged"),
        ("clstune.json", '{"format_version": 99}', "Upgrade clstune"),
    ],
)
def test_a_damaged_folder_is_named(model, name, content, message):
    shutil.copytree(model, "copy")
    Path("copy", name).write_text(content)
    with pytest.raises(InputError, match=message):
        cls_core.load("copy")
