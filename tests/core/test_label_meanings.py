"""Votes, probabilities, blanks and HTML are read as they are meant, or the refusal's own advice leads there."""

import json
import re
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import cls_core
from cls_core.config.files import load_config, parse_assignments
from cls_core.config.sections import Train
from cls_core.data.frames import as_path
from cls_core.export import export_hf
from cls_core.runtime.errors import InputError
from cls_core.scoring.multi_label import MultiLabel
from cls_core.tasks.catalogue import prepare_dataset, read_dataset
from cls_core.train import train
from tests.core.test_layouts import CLASSES, CODES, ROWS, jsonl, read, relabelled, save, table, workbook
from tests.tiny import FILLER, command, make_trainer

TAGGED = [(text, sorted({label, CLASSES[n // 8]})) for n, (text, label) in enumerate(ROWS)]


def other(label):
    return CLASSES[CLASSES.index(label) - 1]


def shares(label):
    return {name: {label: 2 / 3, other(label): 1 / 3}.get(name, 0.0) for name in CLASSES}


def votes(label):
    return [other(label), label, label]


def studio(text, label):
    results = ([{"from_name": "kind", "value": {"taxonomy": [[vote]]}}] for vote in votes(label))
    return {"data": {"text": text}, "annotations": [{"result": result} for result in results]}


OPINIONS = {
    "by name": lambda: save("a.jsonl", jsonl(lambda t, c: {"text": t, "label": shares(c)})),
    "by name, in a cell": lambda: save("a.csv", table(lambda c: f'"{shares(c)}"')),
    "in columns": lambda: save(
        "a.csv", table(lambda c: ",".join(f"{p:.3f}" for p in shares(c).values()), header=f"text,{','.join(CLASSES)}")
    ),
    "counts": lambda: save("a.jsonl", jsonl(lambda t, c: {"text": t, "label": {c: 2, other(c): 1}})),
    "a list": lambda: save("a.jsonl", jsonl(lambda t, c: {"text": t, "labels": votes(c)})),
    "a list in a cell": lambda: save("a.csv", table(lambda c: ";".join(votes(c)))),
    "a column each": lambda: save("a.csv", table(lambda c: ",".join(votes(c)), header="text,Rater A,Rater B,Rater C")),
    "by person": lambda: save(
        "a.jsonl", jsonl(lambda t, c: {"text": t, "label": dict(zip("xyz", votes(c), strict=True))})
    ),
    "a row each": lambda: save(
        "a.csv",
        table(rows=[(t, f"{v},{n}") for t, c in ROWS for n, v in enumerate(votes(c))], header="text,label,worker_id"),
    ),
    "Label Studio": lambda: save("a.json", json.dumps([studio(*row) for row in ROWS])),
}


@pytest.mark.parametrize("form", OPINIONS)
def test_every_form_of_several_opinions_is_one_distribution(form):
    path = OPINIONS[form]()
    assert read(path) == sorted(ROWS)
    data = read_dataset(load_config(None, {}, path))
    expected = [
        [shares(data.problem.spell(target))[name] for name in data.problem.names] for target in data.known.targets
    ]
    np.testing.assert_allclose(data.known.soft, expected, atol=1e-3)
    assert read_dataset(load_config(None, {"data.soft_labels": False}, path)).known.soft is None


def test_probabilities_by_position_are_trained_on_and_a_tie_is_no_label(text_run):
    rows = [*((words(number), label) for number, (_, label) in enumerate(ROWS)), ("one of the two", None)]
    save("a.jsonl", jsonl(lambda t, c: {"text": t, "label": list(shares(c).values()) if c else [0.5, 0.5, 0]}, rows))
    assert read("a.jsonl") == sorted((text, CLASSES.index(label)) for text, label in rows[:-1])
    targets = make_trainer({**text_run, "data.path": "a.jsonl"}).batch(np.arange(4))["targets"]
    torch.testing.assert_close(targets.sort().values, torch.tensor([[0, 1 / 3, 2 / 3]] * 4))


@pytest.mark.parametrize("stray", ["N/A", "12.5"])
def test_a_stray_value_among_probabilities_is_named(stray):
    save("a.csv", Path(OPINIONS["in columns"]()).read_text() + f"Odd one,{stray},0.5,0.5\n")
    with pytest.raises(InputError, match=f"line 26: expected a probability, and found '{stray}'"):
        read("a.csv")


def test_ratings_by_several_people_are_averaged_for_a_regression():
    save("a.csv", table(lambda c: f"{len(c)},{CLASSES.index(c)},", header="text,rater_1,rater_2,rater_3"))
    assert read("a.csv", problem="regression") == sorted((t, (5 + CLASSES.index(c)) / 2) for t, c in ROWS)


def merged():
    book = openpyxl.Workbook()
    for number, (text, label) in enumerate([("text", "label"), *sorted(ROWS, key=lambda row: row[1])]):
        book.active.append([text, label if number % 8 == 1 or not number else None])
    for first in (2, 10, 18):
        book.active.merge_cells(f"B{first}:B{first + 7}")
    book.save("book.xlsx")
    return "book.xlsx"


def chat(text, label):
    turns = [
        ("system", "Sort it."),
        ("user", "An example"),
        ("assistant", "tools"),
        ("user", text),
        ("assistant", label),
    ]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def texts_of(label):
    return [text for text, own in ROWS if own == label]


SURVEY = 'text,label,Start\nWhat happened?,Which kind?,Start date\n"{""ImportId"":1}",QID2,start'
LAYOUTS = {
    "chat": lambda: save("a.jsonl", jsonl(chat)),
    "intents": lambda: save(
        "a.json", json.dumps({"intents": [{"tag": c, "patterns": texts_of(c), "responses": ["Ok."]} for c in CLASSES]})
    ),
    "merged cells": merged,
    "a sheet for each class": lambda: workbook({label: [[text] for text in texts_of(label)] for label in CLASSES}),
    "nested": lambda: save("a.jsonl", jsonl(lambda t, c: {"id": 1, "fields": {"text": t, "size": 3}, "label": c})),
    "a survey": lambda: save(
        "a.csv",
        table(
            lambda c: f"{c},2026-03-01",
            header=SURVEY,
        ),
    ),
    "HTML": lambda: save(
        "a.csv",
        table(rows=[(f"<style>p {{margin: 0}}</style><p>{t.replace(' ', '&#32;', 1)}</p>", c) for t, c in ROWS]),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_further_layouts(name):
    assert read(LAYOUTS[name]()) == sorted(ROWS)


def test_tags_in_slots_under_one_name_or_several_and_joined_by_semicolons():
    def slots(header):
        return save("a.csv", table(lambda tags: ",".join([*tags, ""][:2]), TAGGED, header))

    assert read(slots("text,Labels,Labels")) == read(slots("text,a,b"), label=["a", "b"]) == sorted(TAGGED)
    assert read(save("a.csv", table(";".join, TAGGED))) == sorted(TAGGED)


def test_named_nested_fields_lists_of_one_and_a_note_in_a_late_margin():
    save("a.jsonl", jsonl(lambda t, c: {"text": "Hello", "fields": {"body": t, "kinds": [c]}}))
    assert read("a.jsonl", text="fields.body", label="fields.kinds", problem="single_label") == sorted(ROWS)
    rows = [(f"Item {n}", CLASSES[n % 3]) for n in range(1100)]
    assert read(workbook({"Rows": [("text", "label"), *rows[:-1], (*rows[-1], None, "Check this")]})) == sorted(rows)


def test_angle_brackets_in_plain_text_stay():
    rows = [(f"<< {text} >> binds <e1>x</e1> if a < b", label) for text, label in ROWS]
    assert read(save("a.csv", table(rows=rows))) == sorted(rows)


def test_a_model_of_html_reads_it_everywhere_and_its_export_says_so(text_run, texts):
    frame = pd.read_csv(texts() / "train.csv")
    model = cls_core.load(train(data=frame.assign(text="<div>" + frame["text"] + "</div>"), overrides=text_run).folder)
    marked = "<html><head><style>owl {}</style></head><body><p>red apple</p></body></html>"
    assert model.predict([marked]) == model.predict(pd.DataFrame({"text": [marked]})) == model.predict(["red apple"])
    assert "html_text.extract_text" in (export_hf("model", "exported") / "README.md").read_text()


def test_a_frame_and_its_file_follow_one_rule_on_blanks():
    for blank, expected in ((2, 26), (60, None)):
        save("a.csv", table(";".join, [*TAGGED, *((f"Unread {n}", []) for n in range(blank))]))
        with as_path(pd.read_csv("a.csv")) as folder:
            for path in ("a.csv", folder):
                if expected:
                    assert len(read_dataset(load_config(None, {}, path)).known) == expected
                else:
                    with pytest.raises(InputError, match="60 of 84 rows are blank"):
                        read_dataset(load_config(None, {}, path))


def test_a_gap_is_unknown_among_explicit_answers_and_no_among_ticks():
    def targets(absent):
        cats = [
            {name: 1 if name in tags else absent for name in CLASSES if (n, name) != (0, "birds")}
            for n, (_, tags) in enumerate(TAGGED)
        ]
        save("a.jsonl", jsonl(lambda t, c: {"text": t, "cats": c}, zip([t for t, _ in TAGGED], cats, strict=True)))
        return read_dataset(load_config(None, {}, "a.jsonl")).known.targets

    assert (targets(0) < 0).sum() == 1 and targets(None).dtype == bool


@given(st.integers(0, 999))
def test_what_is_predicted_for_an_unknown_label_changes_no_loss_and_no_score(seed):
    random, problem = np.random.default_rng(seed), MultiLabel(CLASSES)
    targets, logits = random.integers(-1, 2, (30, 3)).astype(np.int8), random.normal(size=(30, 3))
    found, settings = [], Train(metric="macro_f1")
    for values in (logits, np.where(targets < 0, random.normal(size=(30, 3)), logits)):
        calibration = problem.calibrate(values, targets, settings)
        outcomes = problem.judge(values, targets, calibration, "macro_f1")
        found.append((calibration, problem.score(outcomes, targets), outcomes.brier_scores.tolist()))
    assert found[0] == found[1]
    known = targets >= 0
    assert found[1][1]["micro_f1"] == pytest.approx(f1_score(targets[known], outcomes.predicted[known]))


def test_a_rare_class_changes_the_default_metric_and_the_baseline_is_shown(text_run, texts, capsys):
    frame = pd.read_csv(texts() / "train.csv")
    frame.assign(label=["rare"] * 4 + ["usual"] * 44).to_csv("a.csv", index=False)
    assert command("cls_core.train", "--data", "a.csv", "--set", f"model.name={text_run['model.name']}") == 0
    printed = capsys.readouterr()
    assert (
        "91.7% right, so the metric is macro_f1" in printed.err and "commonest answer: accuracy 1.0000" in printed.out
    )
    assert cls_core.load("model").config.train.metric == "macro_f1"
    model = cls_core.load(train(overrides=text_run, out="usual").folder)
    assert model.config.train.metric is None and model.evaluate(texts() / "dev.csv").baseline["accuracy"] == 16 / 30


def test_a_column_that_gives_the_label_away_is_named():
    save("a.csv", table(lambda c: f"Desk {CLASSES.index(c)},{c}", header="body,desk,label"))
    notes = "".join(read_dataset(load_config(None, {"data.text": ["body", "desk"]}, "a.csv")).notes)
    assert "'desk' gives the label away" in notes and "'body' gives" not in notes


def test_formats_that_are_not_read_and_names_in_a_code_page_say_so():
    with closing(sqlite3.connect("rows.data")) as database:
        database.execute("CREATE TABLE rows (text)")
    for path, name in (("rows.data", "SQLite"), (save("set/a.xml", "<a/>")[:3], "XML"), (save("a.arff", "%"), "ARFF")):
        with pytest.raises(InputError, match=f"{name}.* files are not read"):
            read(path)
    with zipfile.ZipFile("a.zip", "w") as archive:
        for number, (text, label) in enumerate(ROWS):
            archive.writestr(f"{label}/{number}.txt", text)
    content = Path("a.zip").read_bytes()
    with pytest.raises(InputError, match="encoding of its folders' names"):
        read(save("a.zip", content.replace(b"fruit/", "水果x/".encode("gbk"))))
    assert "éxyz" in {label for _, label in read(save("a.zip", content.replace(b"fruit/", "éxyz/".encode())))}


def words(number):
    return " ".join(FILLER[int(digit)] for digit in f"{number:03}")


AGREEING = table(lambda c: ",".join([str(int(c == "fruit"))] * 3), header="text,ann,ben,cem")
# Each with the settings under which it is refused.
REFUSED = {
    "votes or labels": (AGREEING, {}),
    "two targets": (
        table(lambda c: f"{c},{'low' if c == 'fruit' else 'high'}", header="text,a,b"),
        {"label": ["a", "b"]},
    ),
    "blanks": (table(";".join, [*TAGGED, *((f"Unread {n}", []) for n in range(30))]), {}),
    "file names": (table(rows=[(f"mail {n}.txt", label) for n, (_, label) in enumerate(ROWS)]), {}),
    "joined": (table("/".join, TAGGED), {}),
    "slip": (table() + "One more,fruti\n", {}),
    "mark": (relabelled(0, 1, 2, -1), {}),
    "codes": (relabelled(*CODES), {}),
    "label column": (table(lambda c: f"{len(c) + ord(c[0])},{c}", header="text,rating,desk"), {}),
    "text column": (table(lambda c: f"Web form,{c}", header="story,title,label"), {}),
    "outlier": (
        "text,score\n" + "".join(f"t {n},{9999 if n == 9 else n % 3}.{n}\n" for n in range(40)),
        {"problem": "regression"},
    ),
    "sheets": (lambda: workbook({c: [("text", "id"), *((t, 1) for t in texts_of(c))] for c in CLASSES}), {}),
    "class.txt": (lambda: save("set/class.txt", "a\nb\nc\n") and save("set/train.csv", relabelled(1, 2))[:3], {}),
    "emoji": (table(rows=[(f"{words(n // 2)} the new one {'😀😡'[n % 2]}", n % 2) for n in range(40)]), {}),
    "cut": (table(rows=[(f"{'the ' * 20}{words(n)}", n % 2) for n in range(40)]), {"max_len": 16}),
}
_ADVICE = re.compile(r"""(data\.\w+)(?:=("?\[.*?\]|\*|\w+)| to (?!\w+ if it)(\w+)(?:[^.]*? or (?:to )?(\w+))?)""")


@pytest.mark.parametrize("name", REFUSED)
def test_each_setting_that_a_refusal_offers_gets_past_it(name, text_run):
    content, settings = REFUSED[name]
    path = content() if callable(content) else save("a.csv", content)

    def refusal(changes):
        asked = {"model.name": text_run["model.name"], **{f"data.{key}": value for key, value in settings.items()}}
        config = load_config(None, {**asked, **changes}, path)
        try:
            dataset = read_dataset(config)
            if name in ("emoji", "cut"):
                prepare_dataset(dataset, [config])
        except InputError as error:
            return error.for_command()
        return ""

    message = refusal({})
    offered = [f"{key}={value}" for key, *values in _ADVICE.findall(message) for value in values if value]
    outcomes = [refusal(parse_assignments([assignment])) for assignment in offered]
    assert offered and message not in outcomes and "" in outcomes, (message, offered, outcomes)
