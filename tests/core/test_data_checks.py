from pathlib import Path

import pytest

from cls_core.config.files import load_config
from cls_core.runtime.errors import InputError
from cls_core.tasks.catalogue import read_dataset

GOOD = "text,label\n" + "".join(f"text number {index},{'ab'[index % 2]}\n" for index in range(10))


def read(files, **settings):
    for name, content in files.items():
        Path(name).write_text(content, encoding="utf-8")
    return read_dataset(load_config(None, {"data": settings}, "."))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.csv": GOOD + "one, two, three,a\n"}, r"train\.csv, line 12 has 4 fields.*double quotes"),
        ({"train.csv": GOOD.replace("number 0", "number, 0")}, r"train\.csv, line 2 has 3 fields"),
        ({"train.csv": GOOD + '"never closed,a\nnext,b\n'}, r"line 12: a double quote is not closed"),
        ({"train.csv": GOOD.replace(",b", ",a")}, "only the label 'a'"),
        ({"train.csv": "title,body,label\nx y,z w,a\nq r,s t,b\n"}, 'title, body, label.*"data.text": "title"} or'),
        ({"train.csv": GOOD + "more text,a|b\n"}, "Set data.problem to multi_label or single_label"),
        ({"train.csv": GOOD + "more text,A\n"}, "differ only in case"),
        ({"train.csv": ""}, "is empty"),
        ({"train.csv": "label\na\nb\n"}, "needs a text and a label column"),
        ({"train.txt": "".join(f"text {n}\t{n % 2}\tchecked\n" for n in range(9))}, '{"data.label": 1}'),
        (
            {"train.csv": "text,score\n" + "".join(f"t {n},{n}.5\n" for n in range(30)) + "Total,450\n"},
            "line 32.*total",
        ),
        ({"train.csv": GOOD, "train.tsv": GOOD}, "the train split could be"),
        ({"train.csv": GOOD + "x" * 1_000_001 + ",a\n"}, "line 12.*limit of 1,000,000 characters"),
        ({"train.csv": "text,label\n" + "".join(f"t {n},c{n // 3}\n" for n in range(30_003))}, "limit is 10,000"),
        ({"train.jsonl": '{"text": "x", "label": 1}\n{"text": \n'}, r"train\.jsonl, line 2: not valid JSON"),
        ({"train.xlsx": "not a workbook"}, "not an xlsx workbook"),
        ({"train.parquet": "not parquet"}, "not a Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named(files, message):
    with pytest.raises(InputError, match=message):
        read(files)


def test_columns_can_be_named_or_numbered():
    files = {"train.csv": "title,body,kind\n" + "".join(f"t {n},b {n},{n % 2}\n" for n in range(10))}
    assert read(files, text=["body", 0], label="Kind").columns.text == ("body", "title")
    with pytest.raises(InputError, match="no column 'bdy'.*Did you mean body"):
        read(files, text="bdy")


def test_skipped_and_shared_rows_are_reported_by_line():
    dataset = read({"train.csv": GOOD + ",a\nno label,\n", "dev.csv": "text,label\nfresh text,a\nText number 3,b\n"})
    notes = "\n".join(dataset.notes)
    assert len(dataset.train) == 9 and "Columns: text 'text', label 'label'" in notes
    assert "1 row(s) with an empty text (line 12)" in notes and "1 row(s) with no label (line 13)" in notes
    assert "left out 1 row(s) whose text is also in the dev data (line 5)" in notes


def test_yaml_as_people_type_it():
    Path("configs").mkdir()
    content = (
        "data:\r\n  path: rows.csv\r\n  label: no\r\ntrain:\r\n  lr: 2e-5\r\nmodel.pooling: max\r\nadversarial:\r\n"
    )
    Path("configs/run.yaml").write_bytes(content.encode("utf-8-sig"))
    config = load_config("configs/run.yaml")
    assert (config.train.lr, config.data.label, config.model.pooling) == (2e-5, "no", "max")
    assert config.data.path == str(Path("configs/rows.csv").resolve())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n\tlr: 1", "line 2: not valid YAML"),
        ("train: {lr: 1, lr: 2}", "duplicate key"),
        ("train: {epochs: true}", "train.epochs cannot be True"),
        ("lr: 1", "Did you mean train.lr"),
        ("format_version: 99", "Upgrade clstune"),
        ("base: {train: {lr: 1}}", "is a search file"),
    ],
)
def test_bad_configs_are_named(content, message):
    Path("run.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_config("run.yaml")
