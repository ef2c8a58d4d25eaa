"""DataFrames, Datasets and dicts; a user's own metric; and the scikit-learn estimator."""

import pickle
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

import cls_core
from cls_core import InputError
from cls_core.audit import audit
from cls_core.config.fields import nest
from cls_core.distill import distill
from cls_core.estimator import TextClassifier
from cls_core.train import train
from tests.tiny import command, make_trainer

LEARNS = {"train.epochs": 8, "train.lr": 0.01}


@pytest.fixture
def frames(texts):
    return {split: pd.read_csv(texts() / f"{split}.csv") for split in ("train", "dev", "test")}


@pytest.fixture
def settings(text_run):
    return {key: value for key, value in text_run.items() if key != "data.path"}


def test_frames_and_datasets_train_the_same_model_as_files(text_run, settings, frames):
    sets = {split: datasets.Dataset.from_pandas(frame).class_encode_column("label") for split, frame in frames.items()}
    expected = train(overrides=text_run, out="files").metrics["test"]
    assert train(nest(settings), data=frames, out="frames").metrics["test"] == expected
    trained = train(settings, data=datasets.DatasetDict(sets), out="datasets")
    assert trained.metrics["test"] == expected and trained.config.data.path is None
    assert list(trained.frame()["epoch"]) == [1, 2] and "test: accuracy" in trained._repr_html_()

    model = cls_core.load("datasets")
    assert model.evaluate(frames["test"]).metrics == model.evaluate(sets["test"].shuffle(0)).metrics | {
        "loss": expected["loss"]
    }
    assert list(model.evaluate(frames["test"]).frame()["label"]) == ["bird", "fruit", "tool"]
    assert len(audit(frames["train"], overrides={"model.name": settings["model.name"]}).frame()) == 48


def test_predictions_join_back_to_a_frame(text_run, frames):
    model = cls_core.load(train(overrides=text_run).folder)
    rows = frames["test"].iloc[[7, 3, 3, 20]].set_axis(list("abcd")).astype({"text": "string"})
    rows.loc["b", "text"] = None
    expected = model.predict([text if isinstance(text, str) else "" for text in rows["text"]])
    for given in (rows, rows[["text"]], rows["text"]):
        found = model.predict(given)
        assert found == expected and list(found.frame().index) == list("abcd") and found[1]["label"] is None
    assert model.predict(rows[:0]) == [] and model.predict(datasets.Dataset.from_pandas(rows)) == expected


def test_a_notebook_shows_labels_as_text(settings, frames):
    frame = frames["train"].replace({"label": {"tool": "<img src=x>"}})
    shown = cls_core.load(train(settings, data=frame).folder).evaluate(frame)._repr_html_()
    assert "&lt;img" in shown and "<img" not in shown


@pytest.mark.parametrize(("data", "cause"), [([1], "cannot be a list"), ({"holdout": None}, "split 'holdout'")])
def test_other_data_is_refused(settings, data, cause):
    with pytest.raises(InputError, match=cause):
        train(settings, data=data)


@pytest.mark.parametrize("kind", ["single_label", "multi_label", "pair"])
@pytest.mark.parametrize("name", ["weighted_f1", "roc_auc", "average_precision"])
def test_further_metrics_are_scikit_learns(text_run, texts, kind, name):
    trained = train(data=texts(kind), overrides={**text_run, "train.metric": name})
    model = cls_core.load("model")
    test = model.read_labelled(file := next(texts(kind).glob("test.*")))[0]
    scores, true = model.scores(test.inputs), model.problem.dense(test.targets)
    if name == "weighted_f1":
        expected = metrics.f1_score(test.targets, model.outcomes(test).predicted, average="weighted")
    else:
        expected = getattr(metrics, f"{name}_score")(
            *((true[:, 1], scores[:, 1]) if kind == "pair" else (true, scores))
        )
    assert trained.metrics["test"][name] == model.evaluate(file).metrics[name] == pytest.approx(expected)


def test_an_own_metric_gets_spelt_labels_and_picks_the_weights(text_run):
    calls = []

    def doubt(true, predicted, probabilities):
        calls.append((true, predicted, probabilities))
        return probabilities["fruit"].mean()

    doubt.lower_is_better = True
    trained = train(overrides={**text_run, **LEARNS, "train.metric": doubt, "train.smooth": True})
    name, (true, predicted, probabilities) = trained.config.train.metric, calls[-1]
    assert set(true) == {"bird", "fruit", "tool"} and predicted == list(probabilities.idxmax(axis=1))
    assert name.startswith("min:") and trained.metrics["dev"][name] == trained.frame()[name].min()
    assert trained.frame()[name].nunique() > 1


def test_a_model_folder_never_imports_its_metric(text_run, texts, monkeypatch):
    Path("costs.py").write_text("def hits(true, predicted):\n    return sum(map(str.__eq__, true, predicted))\n")
    monkeypatch.syspath_prepend(Path.cwd())
    found = train(overrides={**text_run, "train.metric": "costs:hits"}).metrics["test"]
    assert found["costs:hits"] == round(30 * found["accuracy"])
    del sys.modules["costs"]
    test = texts() / "test.csv"
    assert command("cls_core.evaluate", "model", test, "--against", "model") == 0
    assert command("cls_core.predict", "model", test, "--explain") == 0
    distill("model", data=texts(), out="student", overrides={"model.name": text_run["model.name"], "train.epochs": 1})
    assert "costs" not in sys.modules


@pytest.mark.parametrize(
    ("metric", "cause"), [("no_such_module:f", "could not be imported"), (lambda true: 1, "failed .TypeError")]
)
def test_a_faulty_metric_is_named_before_training(text_run, metric, cause):
    with pytest.raises(InputError, match=cause):
        train(overrides={**text_run, "train.metric": metric})
    assert not Path("model").exists()


def test_class_weights_by_name(text_run):
    assert make_trainer({**text_run, "train.class_weights": {"tool": 3}}).loss.class_weights.tolist() == [1, 1, 3]
    assert (
        command(
            "cls_core.train", *(f"--set={k}={v}" for k, v in text_run.items()), "--set=train.class_weights={tool: 3}"
        )
        == 0
    )
    assert cls_core.load("model").config.train.class_weights == {"tool": 3}
    with pytest.raises(InputError, match="no class 'tools'. Did you mean"):
        make_trainer({**text_run, "train.class_weights": {"tools": 3}})


def test_a_model_goes_on_with_a_new_class(settings, frames):
    old = {split: frame[frame["label"] != "bird"] for split, frame in frames.items()}
    before = cls_core.load(train({**settings, **LEARNS}, data=old).folder).network.head.weight
    frames["train"].to_csv("next.csv")
    head = make_trainer({**settings, "model.name": "./model", "data.path": "next.csv"}).network.head
    assert head.weight.shape[0] == 3 and head.weight[1:].equal(before)


@pytest.mark.parametrize("numbered", [False, True])
def test_the_estimator_works_with_scikit_learn(settings, frames, numbered):
    rows = pd.concat(frames.values())
    labels = rows["label"].map({"bird": 10, "fruit": 9, "tool": -1}) if numbered else rows["label"]
    estimator = TextClassifier({**settings, **LEARNS})
    assert cross_val_score(clone(estimator), rows["text"], labels, cv=2).mean() > 0.7
    chances = estimator.fit(list(rows["text"]), labels).predict_proba(rows["text"])
    assert list(estimator.classes_) == sorted(set(labels)) and np.allclose(chances.sum(axis=1), 1)
    assert pickle.loads(pickle.dumps(estimator)).score(rows["text"], labels) > 0.9
    estimator.save("saved")
    assert [row["label"] for row in cls_core.load("saved").predict(rows["text"])] == list(
        estimator.predict(rows["text"])
    )
