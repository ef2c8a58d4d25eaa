"""Reads data by the rules under which a stored config or study began, so that it keeps its rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cls_core.config.sections import TextData
from cls_core.data.assembling import assemble, read_text_dataset
from cls_core.data.columns import training_columns
from cls_core.data.dataset import Dataset
from cls_core.data.layout import find_layout
from cls_core.data.near_duplicates import first_equal
from cls_core.data.reading import named_columns, read_files


def _read_as_format_1(data: TextData) -> Dataset:
    """A usual name settled a column, `class.txt` began at 0, and a pair needed both of its texts.

    Only equal texts stayed together, rare classes were split too, and texts that dev or test held stayed in train.
    """
    chosen, extras, options = named_columns(data)
    with find_layout(data) as layout:
        columns, _ = training_columns(layout.splits["train"](options), chosen, extras, by_content=False)
    data = data.model_copy(update={"text": columns.text, "label": columns.label, "first_class": data.first_class or 0})
    read = read_files(data)
    files = {
        name: rows.take([row for row, texts in enumerate(zip(*rows.texts.columns, strict=True)) if all(texts)])
        for name, rows in read.rows.items()
    }
    groups = first_equal(key for name in ("train", "dev") if name in files for key in files[name].texts.keys())  # noqa: SIM118
    return assemble(replace(read, rows=files, problem=read.learn(files["train"])), groups, data, [], spare_rare=False)


_READERS: dict[int, Callable[[TextData], Dataset]] = {
    1: _read_as_format_1,
    2: partial(read_text_dataset, joins_replies=False),
    3: read_text_dataset,
}


def read_by_its_rules(data: TextData) -> Dataset:
    return _READERS[data.split_version](data)
