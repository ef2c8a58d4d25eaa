"""The ordinary layouts of labelled text all give the same rows, and the doubtful ones a question."""

import bz2
import gzip
import json
import lzma
import re
import tarfile
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cls_core.config.files import load_config
from cls_core.data import reading
from cls_core.data.dataset import Columns
from cls_core.data.formats import archives
from cls_core.runtime.errors import InputError
from cls_core.tasks.catalogue import read_dataset

CLASSES = ["fruit", "tools", "birds"]
ROWS = [(f"Item {n} came {'late, and wet' if n % 4 else 'early'}", CLASSES[n % 3]) for n in range(24)]
TAGGED = [(text, sorted({label, CLASSES[n % 2]})) for n, (text, label) in enumerate(ROWS)]


def save(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def lines(form, rows=ROWS):
    return "".join(form(text, label) + "\n" for text, label in rows)


def jsonl(form, rows=ROWS):
    return lines(lambda text, label: json.dumps(form(text, label)), rows)


def table(cell=str, rows=ROWS, header="text,label"):
    return f"{header}\n" + lines(lambda text, label: f'"{text}",{cell(label)}', rows)


def rows_in(split, problem):
    return sorted((text, problem.spell(t)) for text, t in zip(split.inputs.columns[0], split.targets, strict=True))


def read(path, **settings):
    """The labelled rows, sorted. `evaluate` and `predict` must read the same."""
    config = load_config(None, {"data": settings}, path)
    data = read_dataset(config)
    source = reading.Source(path, data.columns, Columns(), config.data.encoding, data.problem, config.data)
    found = rows_in(data.known, data.problem)
    assert rows_in(*reading.read_labelled_texts(source, data.problem)[:2]) == found
    assert {text for text, _ in found} <= {text for block in reading.read_texts(source, 7) for text in block.columns[0]}
    return found


def zipped(name, files):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in files.items():
            archive.writestr(member, content)
    return name


def task(text, labels):
    result = {"from_name": "kind", "value": {"choices": labels}}
    skipped = {"was_cancelled": True, "result": [{**result, "value": {"choices": ["other"]}}]}
    return {"id": 1, "data": {"text": text}, "annotations": [skipped, {"result": [result]}]}


def shards():
    for index in range(3):
        save(f"set/train-0000{index}-of-00003.csv.gz", gzip.compress(table(rows=ROWS[index::3]).encode()))
    return "set"


def class_folders():
    for number, (text, label) in enumerate([*ROWS, ("Nobody has read this", "unsup")]):
        save(f"set/train/{label}/{number}_7.txt", text)
    return "set"


def tarred():
    with tarfile.open("set.tar.gz", "w:gz") as archive:
        archive.add(class_folders())
    return "set.tar.gz"


def parallel(texts, labels):
    save(f"set/{texts}", lines(lambda text, _: text))
    save(f"set/{labels}", lines(lambda _, label: label))
    return "set"


def workbook(sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("book.xlsx")
    return "book.xlsx"


RECORDS = [{"text": text, "label": label} for text, label in ROWS]
RASA = "nlu:\n- synonym: wet\n  examples: |\n    - damp\n" + lines(
    lambda text, label: f"- intent: {label}\n  examples: |\n    - " + text.replace("Item", '[Item]{"entity": "x"}')
)
SINGLE = {
    "gzip": lambda: save("a.csv.gz", gzip.compress(table().encode())),
    "bzip2": lambda: save("a.jsonl.bz2", bz2.compress(jsonl(lambda t, c: {"text": t, "label": c}).encode())),
    "xz": lambda: save("a.csv.xz", lzma.compress(table().encode("utf-16"))),
    "zip": lambda: zipped("a.zip", {"in/a.csv": table(), "__MACOSX/in/._a.csv": "x", "in/README.txt": "Hello"}),
    "tar": tarred,
    "shards": shards,
    "class folders": class_folders,
    "parallel": lambda: parallel("train_text.txt", "train_labels.txt"),
    "parallel by suffix": lambda: parallel("train.src", "train.label"),
    "fastText": lambda: save("a.train", lines(lambda text, label: f"__label__{label} , {text}")),
    "label first": lambda: save("a.txt", lines(lambda text, label: f"{label} {text}")),
    "label and colon": lambda: save("a.txt", lines(lambda text, label: f"{label}: {text}")),
    "label last": lambda: save("a.txt", lines(lambda text, label: f"{text}@{label}")),
    "label after bars": lambda: save("a.txt", lines(lambda text, label: f"{text} ||| {label}")),
    "wrapped": lambda: save("a.json", json.dumps({"title": "x", "result": {"items": RECORDS, "tags": [{"n": 1}]}})),
    "by column": lambda: save("a.json", json.dumps({"text": [t for t, _ in ROWS], "label": [c for _, c in ROWS]})),
    "pandas' split": lambda: save("a.json", json.dumps({"columns": ["text", "label"], "data": ROWS})),
    "Label Studio": lambda: save("a.json", json.dumps([task(text, [label]) for text, label in ROWS])),
    "doccano": lambda: save("a.jsonl", jsonl(lambda t, c: {"text": t, "label": [c], "Comments": []})),
    "Prodigy": lambda: save(
        "a.jsonl",
        jsonl(lambda t, c: {"text": t, "accept": [c], "answer": "accept"})
        + jsonl(lambda t, c: {"text": f"not {t}", "accept": [c], "answer": "reject"}),
    ),
    "spaCy": lambda: save("a.jsonl", jsonl(lambda t, c: {"text": t, "cats": {k: float(k == c) for k in CLASSES}})),
    "Rasa": lambda: save("nlu.yml", RASA),
    "one-hot columns": lambda: save(
        "a.csv", table(lambda c: ",".join(str(k == c) for k in CLASSES), header="text," + ",".join(CLASSES))
    ),
    "notes sheet": lambda: workbook(
        {"Read me": [["From March"], ["Two", "cells"]], "Rows": [("text", "label"), *ROWS]}
    ),
    "error cells": lambda: workbook({"Rows": [("text", "label"), *ROWS, ("Lost one", "#REF!")]}),
    "questions": lambda: save("a.csv", table(header="Tell us what happened to you,Which of these was it about?")),
    "joined": lambda: save("a.csv", f"\ufeff{table(rows=ROWS[:9])}\ufeff{table(rows=ROWS[9:], header='Text,Label')}"),
    "marks": lambda: save("a.csv", table() + "Unread one,-\nUnread two,?\nUnread three,#N/A\n"),
    "invisible": lambda: save("a.csv", table(rows=ROWS[:20]) + lines(lambda t, c: f'"{t}",\u200e{c}\u200b', ROWS[20:])),
}


@pytest.mark.parametrize("name", SINGLE)
def test_single_label_layouts(name):
    assert read(SINGLE[name]()) == sorted(ROWS)


SEVERAL = {
    "columns": lambda: save(
        "a.csv", table(lambda tags: ",".join(str(int(k in tags)) for k in CLASSES), TAGGED, "body," + ",".join(CLASSES))
    ),
    "fastText": lambda: save(
        "a.txt", lines(lambda t, tags: " ".join(f"__label__{k}" for k in tags) + f"\t{t}", TAGGED)
    ),
    "Label Studio": lambda: save("a.json", json.dumps([task(text, tags) for text, tags in TAGGED])),
    "Label Studio, short": lambda: save(
        "a.jsonl", jsonl(lambda t, tags: {"text": t, "label": {"choices": tags} if tags[1:] else tags[0]}, TAGGED)
    ),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_multi_label_layouts(name):
    assert read(SEVERAL[name]()) == sorted(TAGGED)


@pytest.mark.parametrize(
    "write", [json.dumps, lambda flags: str(flags).replace(",", ""), lambda f: " ".join(map(str, f))]
)
def test_multi_hot_vectors_are_positions(write):
    save("a.csv", table(lambda tags: f'"{write([int(k in tags) for k in CLASSES])}"', TAGGED))
    assert read("a.csv") == sorted((text, sorted(map(CLASSES.index, tags))) for text, tags in TAGGED)


@pytest.mark.parametrize("separator", ["#", "/", " ", " + ", "、"])
def test_joined_labels_are_a_question_and_its_answer_works(separator):
    save("a.csv", table(separator.join, TAGGED))
    with pytest.raises(InputError, match="Set data.problem to multi_label or single_label"):
        read("a.csv")
    assert read("a.csv", problem="multi_label") == sorted(TAGGED)


@pytest.mark.parametrize(
    "labels",
    [
        ["very good", "good", "bad", "very bad"],
        ["sport/tennis", "sport/golf", "food/fish"],
        ["C#", "C++", "F#"],
        ["+", "-"],
        ["-1", "0", "1"],
        ["plan a"] * 7 + ["plan b"],
        ["level1"] * 7 + ["level2"],
    ],
)
def test_ordinary_labels_raise_no_question(labels):
    rows = [(text, labels[number % len(labels)]) for number, (text, _) in enumerate(ROWS)]
    assert read(save("a.csv", table(rows=rows))) == sorted(rows)


def relabelled(*labels):
    return table(rows=[(text, labels[n % len(labels)]) for n, (text, _) in enumerate(ROWS)])


CODES = [f"{major}.{minor}" for major in (1, 2, 3) for minor in range(1, 9)]
QUESTIONS = [
    (table() + "One more,fruti\n", "'fruti'.*data.similar_labels", {"similar_labels": "merge"}, CLASSES),
    (table() + "One more,tool\n", "'tool'.*data.similar_labels", {"similar_labels": "keep"}, [*CLASSES, "tool"]),
    (relabelled(0, 1, 2, -1), r"data.no_label=\[-1\]", {"no_label": [-1]}, ["0", "1", "2"]),
    (table() + "One more,N/A\n", r"data.no_label=\[\]", {"no_label": []}, [*CLASSES, "N/A"]),
    (relabelled(*CODES), "single_label or regression", None, None),
    (relabelled('"0,1"', '"1,2"', '"0,2"'), "multi_label or regression", {"problem": "multi_label"}, ["0", "1", "2"]),
    (
        table(lambda c: f"{len(c) + ord(c[0])},{c}", header="text,rating,desk"),
        "data.label=desk",
        {"label": "desk"},
        CLASSES,
    ),
    (table(lambda c: f"Web form,{c}", header="story,title,label"), "data.text=story", {"text": "story"}, CLASSES),
    ("label,text,,\n" + lines(lambda text, label: f"{label},{text},"), "line 3.*without a name", None, None),
    (table() + "One more,birds.\n", "'birds.'.*data.similar_labels", {"similar_labels": "merge"}, CLASSES),
    (table(lambda c: f"{int(c == 'fruit')},1", header="text,a,b") + "Odd,n/a,0\n", "line 26.*found 'n/a'", None, None),
    (table() + "label,text\n", "line 26 is a second header", None, None),
]


@pytest.mark.parametrize(("content", "question", "answer", "names"), QUESTIONS, ids=[entry[1] for entry in QUESTIONS])
def test_two_plausible_readings_are_a_question_and_its_answer_works(content, question, answer, names):
    with pytest.raises(InputError) as refusal:
        read(save("a.csv", content))
    assert re.search(question, refusal.value.for_command())
    if answer:
        assert sorted(read_dataset(load_config(None, {"data": answer}, "a.csv")).problem.names) == sorted(names)


def test_class_txt_that_could_count_from_0_or_1_is_a_question():
    save("set/train.csv", relabelled(1, 2))
    save("set/class.txt", "first\nsecond\nthird\n")
    with pytest.raises(InputError, match="class.txt.*data.first_class"):
        read("set")
    names = [read_dataset(load_config(None, {"data.first_class": n}, "set")).problem.names for n in (0, 1)]
    assert names == [["second", "third"], ["first", "second"]]


def test_quotes_written_with_backslashes():
    rows = [(f'It says "no", twice, in {number}', label) for number, (_, label) in enumerate(ROWS)]
    assert read(save("a.csv", "text,label\n" + lines(lambda t, c: f"{json.dumps(t)},{json.dumps(c)}", rows))) == sorted(
        rows
    )


def test_a_workbooks_line_breaks_and_sheets():
    path = workbook({name: [("text", "label"), *((f"{t}_x000D_\n{name}", c) for t, c in ROWS)] for name in ("a", "b")})
    with pytest.raises(InputError, match="several sheets.*data.sheet"):
        read(path)
    assert read(path, sheet="b") == sorted((f"{text}\nb", label) for text, label in ROWS)


def test_decimal_targets():
    targets = [Decimal(f"{n}.25") for n in range(24)]
    pq.write_table(pa.table({"text": [text for text, _ in ROWS], "score": targets}), "a.parquet")
    assert sorted(target for _, target in read("a.parquet")) == list(map(float, targets))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Посылка пришла вовремя, всё очень хорошо"),
        ("cp1250", "Zásilka přišla včas a všechno je v pořádku"),
        ("cp1253", "Το δέμα έφτασε στην ώρα του και όλα είναι καλά"),
        ("cp932", "荷物は時間どおりに届きました"),
        ("cp949", "소포가 제시간에 도착했어요"),
        ("big5", "包裹準時送到，一切都很好"),
    ],
)
def test_code_pages(encoding, text):
    rows = [(f"{text} {number}", label) for number, (_, label) in enumerate(ROWS)]
    assert read(save("a.csv", table(rows=rows).encode(encoding))) == sorted(rows)


def test_utf_8_that_shows_only_at_the_end_of_one_long_line():
    padded = [{**record, "padding": " " * 50_000} for record in RECORDS] + [{"text": "déçu", "label": "fruit"}]
    assert ("déçu", "fruit") in read(save("a.json", json.dumps(padded, ensure_ascii=False)), text="text")


def test_lines_without_labels_keep_their_first_word():
    questions = [f"{['What', 'How'][n % 2]} is item {n}" for n in range(24)]
    with pytest.raises(InputError, match="needs a text and a label"):
        read(save("a.txt", "\n".join(questions)))
    data = read_dataset(load_config(data=SINGLE["label first"]()))
    source = reading.Source(save("b.txt", "\n".join(questions)), data.columns, Columns(), None, data.problem)
    assert next(reading.read_texts(source, 99)).columns[0] == questions


def test_a_label_that_train_lacks_is_a_reported_mistake():
    save("set/train.csv", table())
    save("set/test.csv", "text,label\nSomething new,fruit\nSomething else,fish\n")
    data = read_dataset(load_config(data="set"))
    assert sorted(data.problem.names) == sorted(CLASSES) and "1 test row(s) have a label" in " ".join(data.notes)
    assert data.problem.measure(data.test.targets[[0, 0]], data.test.targets)["accuracy"] == 0.5


def test_the_notes_show_what_was_read():
    notes = "\n".join(read_dataset(load_config(data=save("a.csv", table() + "One more,fruit\n"))).notes)
    assert "Classes, with their rows: fruit 9, birds 8, tools 8." in notes and "Sample: 'One more' -> 'fruit'" in notes


def test_incomplete_sets_of_files_are_refused():
    next(Path(shards()).iterdir()).unlink()
    with pytest.raises(InputError, match="has 2 of 3 shards"):
        read("set")
    save("pair/x_train.txt", lines(lambda text, _: text))
    save("pair/y_train.txt", lines(lambda _, label: label, ROWS[1:]))
    with pytest.raises(InputError, match="x_train.txt, line 24.*do not line up"):
        read("pair")


def test_an_archive_stays_within_its_limit_and_its_folder(monkeypatch, tmp_path):
    assert read(zipped("a.zip", {f"../../../../../../{tmp_path}/escaped.csv": table()})) == sorted(ROWS)
    assert not Path("escaped.csv").exists()
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 500)
    for name in ("gzip", "zip", "tar", "notes sheet"):
        with pytest.raises(InputError, match="unpacks to more than"):
            read(SINGLE[name]())


@pytest.mark.parametrize("problem", ["single_label", "multi_label"])
def test_a_label_of_invisible_characters_is_no_label(problem):
    path = save("a.csv", table() + "a further text,\u200b\n")
    found = read_dataset(load_config(None, {"data.problem": problem}, path))
    assert found.problem.names == sorted({label for _, label in ROWS})
    assert len(found.known) == len(ROWS) + (problem == "multi_label")


def test_an_error_inside_an_archive_names_the_archive():
    path = zipped("a.zip", {"train.csv": table().encode() + b"caf\xe9,x\n", "test.csv": table()})
    with pytest.raises(InputError, match=r"^\S*a\.zip.train\.csv is not utf-8"):
        read_dataset(load_config(None, {"data.encoding": "utf-8"}, path))
