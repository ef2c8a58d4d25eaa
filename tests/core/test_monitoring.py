"""A least recall, slices, and drift."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cls_core
from cls_core.export import export_hf, export_onnx
from cls_core.monitor import monitor
from cls_core.runtime.errors import InputError
from cls_core.scoring.acceptance import Acceptance
from cls_core.scoring.drift import Profile
from cls_core.scoring.multi_label import MultiLabel
from cls_core.scoring.problem import UNCALIBRATED
from cls_core.scoring.single_label import SingleLabel
from cls_core.scoring.slices import score_slices
from cls_core.train import train
from tests.tiny import FILLER, TOPICS, command, sentence

CLASSES = SingleLabel.learn(["a", "b", "c"], "", str)


def rows(count, seed, topics=("fruit", "fruit", "tool", "bird"), noise=0.25):
    """A `noise` share of the birds read like fruit, so that finding them costs precision."""
    chance = random.Random(seed)
    labels = chance.choices(topics, k=count)
    texts = [sentence(chance, ["fruit" if label == "bird" and chance.random() < noise else label]) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels})


@pytest.fixture(scope="module")
def model(encoder, tmp_path_factory):
    settings = {"model.name": encoder(), "train.epochs": 6, "train.lr": 0.01, "model.head": "kernel"}
    data = {"train": rows(300, 0), "dev": rows(600, 1)}
    return train(
        data=data, out=tmp_path_factory.mktemp("model") / "m", overrides={**settings, "train.precision": "fp32"}
    ).folder


def drawn(problem, random, count):
    targets = random.random((count, 3)) < 0.3 if problem.takes_several else random.integers(3, size=count)
    return 1.5 * problem.dense(targets) - 1 + random.normal(size=(count, 3)), targets


@pytest.mark.parametrize("problem", [CLASSES, MultiLabel.learn([["a", "b", "c"]], "", str)], ids=["single", "multi"])
def test_a_least_recall_holds_on_new_rows_without_being_far_above(problem):
    random = np.random.default_rng(0)
    (fresh, truth), recalls = drawn(problem, random, 30_000), []
    for _ in range(150):
        logits, targets = drawn(problem, random, 900)
        shortfalls = problem.shortfalls(problem.scores(logits, UNCALIBRATED), UNCALIBRATED)
        acceptance = Acceptance(900, 0, []).with_recalls(shortfalls, problem.dense(targets), np.arange(900))
        rule = acceptance.rule(problem, UNCALIBRATED, None, "b=0.9")
        recalls.append(problem.per_class(problem.judge(fresh, truth, rule.calibration).predicted, truth)[1]["recall"])
    assert np.mean(np.array(recalls) >= 0.9) >= 0.9 and np.mean(recalls) < 0.94


def test_copies_of_a_row_do_not_vouch_for_a_recall():
    acceptance = Acceptance(5, 0, []).with_recalls(np.zeros((500, 3)), np.ones((500, 3)), np.arange(500) % 5)
    with pytest.raises(InputError, match="cannot support a recall of 0.9, which takes 36 of them. They support 0.47"):
        acceptance.rule(CLASSES, UNCALIBRATED, None, {"a": 0.9})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_recall": "brid=0.9"}, "Did you mean bird"),
        ({"min_recall": "0.9"}, "takes a class and a share"),
        ({"min_recall": {"bird": 90}}, "takes a class and a share"),
        ({"min_recall": {"bird": 0.9, "tool": 0.9}}, "Give one"),
        ({"min_recall": {"bird": 0.9}, "min_precision": 0.7}, "Give one of the two"),
    ],
)
def test_a_recall_that_cannot_be_promised_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        cls_core.load(model).predict(["owl"], **options)


def test_every_runtime_gives_the_labels_of_a_least_recall(model, capsys):
    (fresh := rows(300, 2)).to_csv("fresh.csv", index=False)
    predictor, asked = cls_core.load(model), {"min_recall": {"bird": 0.9}}
    usual, wanted = (predictor.predict(fresh, **options).frame()["label"] for options in ({}, asked))
    assert (usual[fresh.label == "bird"] == "bird").mean() < 0.85 < (wanted[fresh.label == "bird"] == "bird").mean()
    assert set(wanted[wanted != usual]) == {"bird"}
    assert (
        command("cls_core.evaluate", model, "fresh.csv", "--min-recall", "bird=0.9", "--metric", "recall", "--json")
        == 0
    )
    printed = capsys.readouterr()
    assert json.loads(printed.out)["metrics"]["recall"] > 0.85 and "'bird' has a precision of 0." in printed.err

    assert command("cls_core.export", model, "--onnx", "light", "--min-recall", "bird=0.9") == 0
    assert command("cls_core.predict", "light", "fresh.csv", "--out", "said.csv") == 0
    assert list(pd.read_csv("said.csv")["label"]) == list(wanted)
    with pytest.raises(InputError, match="another least recall"):
        cls_core.load_onnx("light").predict(["owl"], min_recall="tool=0.9")
    from sentence_transformers import SentenceTransformer

    logits = SentenceTransformer(str(export_hf(model, "portable", **asked)), device="cpu").encode(list(fresh.text))
    assert [predictor.problem.names[number] for number in logits.argmax(axis=1)] == list(wanted)


def test_an_onnx_export_is_an_mlflow_model_without_torch(model):
    (fresh := rows(40, 2)).to_csv("fresh.csv", index=False)
    export_onnx(model, "first", min_precision=0.8).rename("light")
    assert "torch" not in Path("light/requirements.txt").read_text() and "serve" in Path("light/README.md").read_text()
    program = """import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "safetensors", "cls_core"]))
import mlflow, pandas
model, rows = mlflow.pyfunc.load_model("light"), pandas.read_csv("fresh.csv")[["text"]]
for params in ({"min_recall": "bird=0.9"}, {"min_precision": 0.8}):
    print(model.predict(rows, params=params).to_json(orient="records"))"""
    lines = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    for line, options in zip(lines, ({"min_recall": "bird=0.9"}, {"min_precision": 0.8}), strict=True):
        wanted = cls_core.load(model).predict(fresh, **options)
        assert [(row["label"], not row.get("reason")) for row in json.loads(line)] == [
            (row["label"], not row.get("reason")) for row in wanted
        ]


def test_a_declined_row_says_why_and_predict_sums_up(model, capsys):
    Path("rows.csv").write_text(
        "\n".join(["id,text", "1,saw drill of the", "2,", "3,a the one", *(f"4,{t}" for t in rows(50, 3).text)])
    )
    assert command("cls_core.predict", model, "rows.csv", "--min-precision", 0.93) == 0
    printed = capsys.readouterr()
    reasons = [json.loads(line)["reason"] for line in printed.out.splitlines()]
    assert reasons[:3] == [None, None, "unfamiliar"] and "unsure" in reasons
    assert f"53 row(s): {reasons.count(None) - 1} answered, {reasons.count('unsure')} declined as unsure" in printed.err
    assert "1 without a text" in printed.err and "tool " in printed.err


def test_slices_mark_the_source_that_is_worse(model, capsys):
    parts = {"web": rows(200, 4, noise=0), "Mail ": rows(100, 5, noise=0), "mail": rows(150, 6, noise=0)}
    parts["forum"] = rows(120, 7, ("bird", "tool"), noise=0.8)
    table = pd.concat(part.assign(source=name) for name, part in parts.items())
    scores = cls_core.load(model).evaluate(table, by="source", metric=lambda true, said: np.mean(np.equal(true, said)))
    assert [(row["value"], row["worse"]) for row in scores.slices[:1]] == [("forum", True)]
    assert {row["value"] for row in scores.slices if not row["worse"]} == {"web", "mail"}
    assert sum(row["rows"] * row["score"] for row in scores.slices) == pytest.approx(
        scores.rows * scores.metrics["accuracy"]
    )
    table.to_csv("rows.csv", index=False)
    assert command("cls_core.evaluate", model, "rows.csv", "--by", "source", "--metric", "macro_f1") == 0
    assert capsys.readouterr().out.count("clearly worse") == 1
    for wrong in (("--by", "sorce"), ("--by", "text"), ("--metric", "f2")):
        assert command("cls_core.evaluate", model, "rows.csv", *wrong) == 2


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
def test_slices_that_are_alike_are_seldom_marked(metric):
    random, marked = np.random.default_rng(0), 0
    slices = dict(enumerate(np.split(np.arange(300), [1, 4, 14, 100])))
    for _ in range(12):
        logits, targets = drawn(CLASSES, random, 300)
        found = score_slices(
            slices, CLASSES.judge(logits, targets, UNCALIBRATED), targets, np.arange(300), CLASSES, metric, 1
        )
        marked += any(row["worse"] for row in found)
        assert all(row["interval"][0] < row["interval"][1] for row in found)
    assert marked <= 1


def test_a_share_that_has_not_changed_raises_no_alarm():
    random, profile = np.random.default_rng(0), Profile(300, 0, 0, [], [], [], [])
    usual, same, more = (
        random.binomial(count, share, 2000) / count for count, share in ((300, 0.03), (500, 0.03), (500, 0.13))
    )
    assert profile.has_risen(usual, same, 500, 1).mean() < 0.005 and profile.has_risen(usual, more, 500, 1).mean() > 0.9


def test_monitor_flags_new_texts_and_a_new_mix_but_not_more_of_the_same(model, capsys):
    same, chance = rows(400, 8), random.Random(0)
    found = monitor(model, same[["text"]])
    assert (
        not found.drifted
        and abs(found.accuracy["now"] - cls_core.load(model).evaluate(same).metrics["accuracy"]) < 0.04
    )
    strange = [" ".join(chance.choices(FILLER, k=9)) for _ in range(60)]
    Path("new.txt").write_text("\n".join([*same.text, *strange, *rows(300, 0).text]))
    assert command("cls_core.monitor", model, "new.txt", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert found["drifted"] is True and "unfamiliar" in found["alarms"][0] and found["rows"] < 470
    assert sum(example["text"] in strange for example in found["examples"]) >= 8
    mixed = monitor(model, rows(400, 9, (*TOPICS, "tool", "tool")))
    assert (mixed.labels[0]["label"], mixed.labels[0]["changed"]) in (("tool", True), ("fruit", True)) and mixed.drifted
    assert command("cls_core.monitor", model, "new.txt") == 0 and "has changed" in capsys.readouterr().out


def test_probabilities_keep_the_index_and_errors_name_the_row(model):
    table = pd.DataFrame({"text": ["saw drill", None, "owl crow"]}, index=["x", "y", "z"])
    found = (predictor := cls_core.load(model)).predict_proba(table)
    assert list(found.dropna().idxmax(axis=1).items()) == [("x", "tool"), ("z", "bird")]
    assert found.loc["x"].sum() == pytest.approx(1) and list(found) == predictor.problem.names
    with pytest.raises(InputError, match="^the DataFrame, row y: expected a text"):
        predictor.predict(table.assign(text=["saw", ["a"], "owl"]))
    with pytest.raises(InputError, match=r'^the DataFrame: .* overrides={"data.text": \["first","second"\]} for both'):
        train(data=rows(30, 0).rename(columns={"text": "first"}).assign(second=rows(30, 1).text))
