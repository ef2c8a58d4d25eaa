"""A figure counts each piece of evidence once, and only rows that are new to the model."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

import cls_core
from cls_core.config.files import load_config
from cls_core.data.splitting import Partition, leave_out_blocks
from cls_core.distill import distill
from cls_core.runtime.errors import InputError
from cls_core.runtime.files import read_folder
from cls_core.tasks.catalogue import read_dataset
from cls_core.train import train
from cls_core.training.loop import Trainer
from tests.tiny import command, make_trainer, sentence, write_texts

KERNEL = {"train.freeze": "all", "model.head": "kernel"}


@pytest.fixture(scope="module")
def model(text_run, tmp_path_factory):
    return train(overrides=text_run, out=tmp_path_factory.mktemp("figures") / "model").folder


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert command("cls_core.evaluate", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def with_copies(rows, how):
    """Each row ten times: as it is, in other case and punctuation, or reworded by the same customer."""
    chance = random.Random(0)
    change = {
        "copies": str,
        "near": lambda text: text.upper() + "!" * chance.randint(0, 1),
        "customer": lambda text: " ".join([*text.split()[:-3], *chance.sample(text.split()[-3:], 3)]),
    }[how]
    rows = rows.assign(customer=range(len(rows)) if how == "customer" else None)
    return pd.concat([rows, *(rows.assign(text=rows["text"].map(change)) for _ in range(9))])


def test_copies_do_not_raise_the_precision_that_is_promised(text_run):
    data, bounds = write_texts(Path("data"), sizes=(100, 60, 10)), []
    for out in ("once", "tenfold"):
        train(data=data, out=out, overrides={**text_run, **KERNEL})
        bounds.append(max(level["bound"] for level in json.loads(Path(out, "acceptance.json").read_text())["levels"]))
        with_copies(pd.read_csv(data / "dev.csv"), "copies").to_csv(data / "dev.csv", index=False)
    assert bounds[1] == pytest.approx(bounds[0], abs=0.02)


@pytest.mark.parametrize("how", ["copies", "near", "customer"])
def test_repeats_do_not_narrow_an_interval(text_run, texts, how, capsys):
    pd.read_csv(texts() / "train.csv").assign(customer=range(48)).to_csv("train.csv", index=False)
    settings = {**text_run, "data.group": "customer"}
    train(data="train.csv", out="good", overrides={**settings, **KERNEL})
    train(data="train.csv", out="poor", overrides={**settings, "model.head_init": "random", "train.epochs": 1})
    with_copies(pd.read_csv(texts() / "test.csv"), how).to_csv("tenfold.csv", index=False)
    files = (texts() / "test.csv", "tenfold.csv")
    once, tenfold = (np.ptp(evaluated(capsys, "good", f, "--against", "poor")["against"]["interval"]) for f in files)
    assert tenfold > 0.55 * once


def test_a_dev_file_keeps_its_groups_and_times(text_run, texts):
    for name, first_day in (("train", 1), ("dev", 100)):
        rows = pd.read_csv(texts() / f"{name}.csv")
        days = first_day + np.arange(len(rows))
        rows.assign(customer=days // 2, day=days).to_csv(f"{name}.csv", index=False)
    dataset = read_dataset(load_config(None, {"data.group": "customer"}, "."))
    assert len(np.unique(dataset.known.groups[dataset.dev_rows])) == 15
    dataset = read_dataset(load_config(None, {"data.time": "day"}, "."))
    ((_, scored),) = leave_out_blocks(dataset.known)
    assert set(scored) <= set(dataset.dev_rows)


def test_a_graphs_fold_self_trains_on_the_nodes_that_it_does_not_train_on(graph_run):
    whole = make_trainer({**graph_run, "train.self_training": 1.0})
    rows = np.arange(5, len(whole.dataset.known))
    others = Trainer(whole.config, whole.dataset, rows=Partition(rows, np.arange(5))).setup.unlabelled.inputs.indices
    assert sorted([*others, *whole.dataset.known.inputs.indices[rows]]) == list(range(200))


def test_the_loss_is_that_of_the_predicted_probabilities(model, texts):
    rows, predictor = pd.read_csv(texts() / "test.csv"), cls_core.load(model)
    rows.loc[:1, "label"] = "unheard of"
    found = predictor.predict(rows, top_k=3)
    chances = pd.DataFrame([{entry["label"]: entry["score"] for entry in row["top"]} for row in found])
    chances = chances.assign(**{"unheard of": 0.0}).sort_index(axis=1)
    expected = reference.log_loss(rows["label"], chances.div(chances.sum(axis=1), axis=0))
    assert predictor.calibration.temperature != pytest.approx(1, abs=0.05)
    assert predictor.evaluate(rows).metrics["loss"] == pytest.approx(expected, abs=1e-3)


def test_a_file_whose_labels_are_all_unknown_is_refused(model, text_run, texts, capsys):
    pd.read_csv(texts() / "test.csv").assign(label=["x", "y"] * 15).to_csv("other.csv", index=False)
    assert command("cls_core.evaluate", model, "other.csv") == 2
    assert "other.csv: none of its labels (x, y)" in capsys.readouterr().err
    with pytest.raises(InputError, match="none of its labels"):
        train(overrides={**text_run, "data.test": "other.csv"})


@pytest.mark.parametrize(("asked", "positive"), [({}, "hate"), ({"data.positive": "not-hate"}, "not-hate")])
def test_average_precision_is_about_the_rarer_class(text_run, asked, positive, capsys):
    data = write_texts(Path("data"), names={"fruit": "not-hate", "tool": "not-hate", "bird": "hate"})
    trained = train(data=data, overrides={**text_run, "train.metric": "average_precision", **asked})
    rows, predictor = pd.read_csv(data / "test.csv"), cls_core.load("model")
    chances = [
        next(e["score"] for e in row["top"] if e["label"] == positive) for row in predictor.predict(rows, top_k=2)
    ]
    expected = pytest.approx(reference.average_precision_score(rows["label"] == positive, chances), abs=1e-3)
    scores = predictor.evaluate(rows)
    assert trained.metrics["test"]["average_precision"] == scores.metrics["average_precision"] == expected
    assert repr(positive) in scores.notes[-1] and scores.notes[-1] in capsys.readouterr().err


def test_rows_that_a_model_was_trained_on_are_left_out(model, text_run, texts, capsys):
    seen, dev, new = (pd.read_csv(texts() / f"{split}.csv") for split in ("train", "dev", "test"))
    pd.concat([seen.assign(text=seen["text"].str.upper()), dev, new]).to_csv("all.csv", index=False)
    found = evaluated(capsys, model, "all.csv")
    assert found["rows"] == 60 and "Left out 48 row(s)" in found["notes"][-1]
    assert command("cls_core.evaluate", model, texts() / "train.csv") == 2

    # It goes on from the first model, and so has seen that one's rows too.
    train(data=dev, out="further", overrides={**text_run, "model.name": str(model), "data.fold_dev": True})
    assert evaluated(capsys, "further", "all.csv")["rows"] == 30
    assert evaluated(capsys, model, "all.csv", "--against", "further")["against"]["rows"] == 30
    long = [text.encode() for text in seen["text"] if len(text) > 20]
    assert not any(text in content for content in read_folder(model).values() for text in long)


def test_a_graph_model_is_not_scored_on_its_training_nodes(graph_run):
    rows = train(overrides=graph_run).metrics["rows"]["train"]
    Path("graph").mkdir()
    for name in ("node", "link"):
        Path("graph", name).write_bytes(Path(graph_run["data.path"], name).read_bytes())
    assert cls_core.load("model").evaluate("graph").rows == 200 - rows


def test_the_unit_of_the_weights_changes_nothing(text_run, texts):
    rows, chance, losses = pd.read_csv(texts() / "train.csv"), random.Random(1), []
    pd.DataFrame({"text": [sentence(chance, ["bird"]) for _ in range(40)]}).to_csv("pool.csv", index=False)
    for unit in (1, 5000):
        rows.assign(weight=unit * (1 + np.arange(48) % 2)).to_csv("rows.csv", index=False)
        settings = {**text_run, "data.path": "rows.csv", "data.weight": "weight", "data.label_names": True}
        teacher = train(overrides={**settings, **KERNEL}, out=f"teacher{unit}")
        student = distill(teacher.folder, data="rows.csv", unlabelled="pool.csv", out=f"s{unit}", overrides=settings)
        losses.append([run.metrics["dev"]["loss"] for run in (teacher, student)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


@pytest.mark.parametrize(("column", "value", "rows"), [("label", 9999, 1), ("label", -500, 3), ("weight", 10_000, 1)])
def test_a_few_rows_that_would_outweigh_all_others_are_asked_about(text_run, texts, column, value, rows):
    table = pd.read_csv(texts() / "train.csv").assign(label=np.linspace(1, 3, 48), weight=1)
    table.loc[7 : 6 + rows, column] = value
    table.to_csv("rows.csv", index=False)
    settings = {**text_run, "data.path": "rows.csv", "data.weight": "weight"}
    with pytest.raises(InputError, match=f"rows.csv, line 9: the .* {value}.*data.outliers=keep"):
        make_trainer(settings)
    assert len(make_trainer({**settings, "data.outliers": "keep"}).dataset.known) == 48


@pytest.mark.parametrize("seed", range(20))
def test_skewed_targets_and_balancing_weights_are_not_outliers(seed):
    chance = np.random.default_rng(seed)
    labels = chance.lognormal(0, 1, 300) * (chance.random(300) < 0.3 + 0.7 * (seed % 2)) + chance.random(300) / 100
    rows = {"text": [f"row {n}" for n in range(300)], "label": labels, "w": np.where(np.arange(300) % 30, 0.5, 15)}
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    assert (
        len(read_dataset(load_config(None, {"data.weight": "w", "data.problem": "regression"}, "rows.csv")).known)
        == 300
    )


def test_weights_that_are_all_zero_in_train_are_named(text_run, texts):
    rows = pd.read_csv(texts() / "train.csv").assign(weight=[0] * 47 + [1], day=range(48))
    with pytest.raises(InputError, match="all have the weight 0"):
        train(data=rows, overrides={**text_run, "data.weight": "weight", "data.time": "day", "data.label": "label"})


def test_an_explanation_shows_only_rows_that_were_trained_on(text_run):
    data = write_texts(Path("data"))
    train(data=data, overrides=text_run)
    kept = pd.read_csv(data / "train.csv").head(2)
    pd.concat([pd.read_csv(data / "test.csv").assign(text=lambda rows: "never " + rows["text"]), kept]).to_csv(
        data / "train.csv", index=False
    )
    (found,) = cls_core.load("model").predict(["never apple pear"], explain=True)
    assert {row["text"] for row in found["nearest"]} == set(kept["text"])


def test_each_predicted_tag_is_explained_by_name(text_run, texts):
    train(data=texts("multi_label"), overrides={**text_run, "train.threshold": 0.0})
    (found,) = cls_core.load("model").predict(["apple pear of the owl crow"], explain=True)
    assert {entry["label"] for side in found["words"].values() for entry in side} == set(found["label"])


def test_a_student_learns_from_frames(model, text_run, texts):
    rows, pool = (pd.read_csv(texts() / f"{split}.csv") for split in ("train", "test"))
    settings = {key: value for key, value in text_run.items() if key != "data.path"}
    student = distill(model, data=rows, unlabelled=pool[["text"]], out="student", overrides=settings)
    assert student.metrics["rows"]["train"] + student.metrics["rows"]["dev"] == 78 and not student.config.data.path
