"""Every way of saving the same rows gives the same rows."""

import csv
import io
import json
from pathlib import Path
from unittest import mock

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cls_core.config.files import load_config
from cls_core.data import assembling, reading
from cls_core.data.dataset import Columns
from cls_core.tasks.catalogue import read_dataset

ROWS = [
    ("Le café était très bon, merci", "pos"),
    ("Déjà vu; the crème brûlée was cold", "neg"),
    ("NA", "None"),
    ("null", "NA"),
    ('She said "never again" and left', "neg"),
    ("It costs 5 € and isn’t worth it", "neg"),
    ("A naïve but lovely little place", "pos"),
    ("None", "null"),
]
CHINESE = [("味道很好，送餐也很快", "好评"), ("等了两个小时，菜都凉了", "差评"), ("分量足，下次还会再来", "好评")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(rows=ROWS, header=("text", "label"), **options):
    content = io.StringIO()
    csv.writer(content, **{"lineterminator": "\n", **options}).writerows([header, *rows] if header else rows)
    return content.getvalue()


def rows_of(split, labels):
    return [(*texts, labels.spell(target)) for *texts, target in zip(*split.inputs.columns, split.targets, strict=True)]


def read_rows(name, content=None, **settings):
    """The file's rows in order, which training and `evaluate` must agree on."""
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    config = load_config(None, {"data": {"train": name, **settings}})
    # The last row is held out, so that train and dev join in the file's order.
    with mock.patch.object(assembling, "hold_out", lambda split, *_, **__: np.split(np.arange(len(split)), [-1])):
        dataset = read_dataset(config)
    source = reading.Source(name, dataset.columns, Columns(), config.data.encoding, dataset.problem, config.data)
    scored, problem, _ = reading.read_labelled_texts(source, dataset.problem)
    assert rows_of(scored, problem) == rows_of(dataset.known, dataset.problem)
    return rows_of(dataset.known, dataset.problem)


FORMS = {
    "plain.csv": delimited(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "utf16.csv": delimited().encode("utf-16"),
    "utf16.txt": delimited(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "windows.csv": delimited(lineterminator="\r\n").encode("cp1252"),
    "mac.csv": delimited(lineterminator="\r"),
    "semicolons.csv": delimited(delimiter=";"),
    "hint.csv": "sep=;\n" + delimited(delimiter=";"),
    "all-quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "header-case.csv": delimited(header=(" Text ", "LABEL ")),
    "spaces.csv": delimited([(f"{text} ", f" {label} ") for text, label in ROWS]),
    "blank-rows.csv": "\n" + delimited().replace("\n", "\n\n,\n"),
    "title.csv": "Reviews exported in March\n\n" + delimited(),
    "title-padded.csv": "Reviews exported in March,\n,\n" + delimited(),
    "trailing-comma.csv": delimited().replace("\n", ",\n"),
    "index.csv": delimited([(n, *row) for n, row in enumerate(ROWS)], ("", "text", "label")),
    "label-first.csv": delimited([row[::-1] for row in ROWS], ("label", "review")),
    "quoted.tsv": delimited(delimiter="\t"),
    "raw.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "no-header.txt": "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "no-header.csv": delimited(header=None),
    "lines.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "lines.json": "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS).encode("utf-8-sig"),
    "array.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_text_files(name):
    assert read_rows(name, FORMS[name]) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16"])
def test_chinese(encoding):
    assert read_rows("zh.csv", delimited(CHINESE).encode(encoding)) == CHINESE


def test_an_emoji_does_not_make_utf_8_look_like_gbk():
    rows = [("some ; words", "a"), ("some a😀 words", "b")]
    assert read_rows("rows.csv", delimited(rows)) == rows


def test_a_named_encoding_overrides_detection():
    rows = [("Очень хороший сервис", "да"), ("Плохая доставка", "нет")]
    assert read_rows("ru.csv", delimited(rows).encode("cp1251"), encoding="cp1251") == rows


def test_parquet():
    pq.write_table(pa.Table.from_pylist(RECORDS), "rows.parquet")
    assert read_rows("rows.parquet") == ROWS


def save_sheet(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("rows.xlsx")


def test_xlsx_with_a_title_and_blank_rows():
    save_sheet([["Reviews"], [], ["Text", "Label"], *ROWS[:3], [], *ROWS[3:]])
    assert read_rows("rows.xlsx") == ROWS


def test_one_and_one_point_zero_are_one_label():
    save_sheet([["text", "label"], ["first", 1], ["second", "1.0"], ["third", 1], ["fourth", 0]])
    assert [label for _, label in read_rows("rows.xlsx")] == [1, 1, 1, 0]


def test_saved_and_hub_data_sets_show_their_class_names(monkeypatch):
    datasets = pytest.importorskip("datasets")
    split = datasets.Dataset.from_list(RECORDS).class_encode_column("label")
    splits = datasets.DatasetDict(train=split.select(range(6)), validation=split.select([6, 7]))
    splits.save_to_disk("saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("owner/reviews", "fr"): splits}[name])
    for path in ("saved", "hf://owner/reviews:fr"):
        dataset = read_dataset(load_config(data=path))
        assert rows_of(dataset.known, dataset.problem) == ROWS and len(dataset.dev) == 2


@pytest.mark.parametrize("labels", [["1", "2", "3"], ["0", "5", "70"], ["-1", "1"], ["01", "1"], ["C++", "R&D"]])
def test_labels_keep_their_spelling(labels):
    rows = [(f"text number {index}", label) for index, label in enumerate(labels * 2)]
    assert read_rows("rows.csv", delimited(rows)) == rows


def test_a_raw_tsv_keeps_unbalanced_quotes():
    rows = [('"It opens and never closes', "a b", "yes"), ("plain row", 'ends here"', "no"), ('5" disk', '"x" y', "no")]
    assert (
        read_rows("rows.tsv", "".join("\t".join(r) + "\n" for r in [("sentence1", "sentence2", "label"), *rows]))
        == rows
    )


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv"])
@given(st.lists(st.text('ab ,;\t"\né中😀', min_size=1).map(lambda text: f"some {text} words"), min_size=2, max_size=6))
def test_whatever_a_spreadsheet_quotes_comes_back(name, texts):
    # A tab and a line break in one cell can read just like two raw rows with a stray quote each.
    assume(name == "rows.csv" or not any("\t" in text and "\n" in text for text in texts))
    rows = [(text, "ab"[index % 2]) for index, text in enumerate(texts)]
    assert read_rows(name, delimited(rows, delimiter="\t" if name.endswith("tsv") else ",")) == rows


def test_decimal_commas_in_a_regression_target():
    rows = [(f"text number {index}", index + 0.25) for index in range(30)]
    content = delimited(
        [(text, str(value).replace(".", ",")) for text, value in rows], ("text", "score"), delimiter=";"
    )
    assert read_rows("rows.csv", content) == rows


@pytest.mark.parametrize("write", ["|".join, "; ".join, ",".join, json.dumps, str])
def test_multi_label_cells(write):
    rows = [("first text", ["a", "b"]), ("second text", []), ("third text", ["b"])]
    content = delimited([(text, write(labels)) for text, labels in rows])
    assert read_rows("rows.csv", content, problem="multi_label") == rows


@pytest.mark.parametrize(
    "names",
    [
        *(("train.csv", f"{dev}.csv", "test.csv") for dev in ("dev", "val", "valid", "validation")),
        ("train/data.csv", "dev/data.csv", "test/data.csv"),
        ("data/train.txt", "data/dev.txt", "data/test.txt"),
    ],
)
def test_folder_layouts(names):
    for name, rows in zip(names, (ROWS[:4], ROWS[4:6], ROWS[6:]), strict=True):
        (path := Path("folder", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(delimited(rows), encoding="utf-8")
    dataset = read_dataset(load_config(data="folder"))
    assert [rows_of(s, dataset.problem) for s in (dataset.train, dataset.dev, dataset.test)] == [
        ROWS[:4],
        ROWS[4:6],
        ROWS[6:],
    ]


def test_class_txt_names_the_labels_and_test_may_have_none():
    (data := Path("folder/data")).mkdir(parents=True)
    for name in ("train", "dev"):
        (data / f"{name}.txt").write_text(f"{name} goal scored\t1\n{name} shares fell\t0\n")
    (data / "test.txt").write_text("a text without a label\nand another one\n")
    (data / "class.txt").write_text("finance\nsports")
    dataset = read_dataset(load_config(data="folder"))
    assert rows_of(dataset.dev, dataset.problem) == [("dev goal scored", "sports"), ("dev shares fell", "finance")]
    assert dataset.test is None
