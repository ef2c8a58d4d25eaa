"""From tables to checked splits of texts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from cls_core.config.schema import Problem, TextData
from cls_core.data.columns import header_names, locate_columns, training_columns
from cls_core.data.dataset import Columns, Dataset, Split
from cls_core.data.formats.reading import open_table
from cls_core.data.formats.table import ReadOptions, Row, Table, is_empty
from cls_core.data.layout import find_layout
from cls_core.data.splitting import hold_out
from cls_core.data.texts import Texts, clean_text
from cls_core.runtime.errors import InputError, Problems, listing
from cls_core.scoring.problem import Labels, infer_problem, is_missing_label, label_key, learn_labels
from cls_core.tasks.interface import Source


@dataclass(frozen=True)
class _Rows:
    """A file's texts with their raw labels and row numbers."""

    table: Table
    numbers: list[int]
    texts: Texts
    cells: list[Any]

    def place(self, index: int) -> str:
        return self.table.place(self.numbers[index])

    def encode(self, labels: Labels) -> Split:
        return Split(self.texts, labels.encode(self.cells, self.place))


def _gather(table: Table, rows: Iterable[Row], text: Sequence[int], label: int | None) -> _Rows:
    found = _Rows(table, [], Texts(tuple([] for _ in text)), [])
    for number, cells in rows:
        try:
            for column, position in zip(found.texts.columns, text, strict=True):
                column.append(clean_text(cells[position]))
        except ValueError as error:
            raise InputError(f"{table.place(number)}: {error}.") from None
        cell = None if label is None else cells[label]
        if isinstance(cell, dict):
            raise InputError(f"{table.place(number)}: a label cannot be an object. Give a word, number or list.")
        found.numbers.append(number)
        found.cells.append(cell)
    return found


def _read_rows(table: Table, trained_on: Columns, chosen: Columns) -> _Rows:
    text, label = locate_columns(table, trained_on, chosen)
    return _gather(table, (row for row in table.rows if not all(map(is_empty, row[1]))), text, label)


def _usable(rows: _Rows, problem: Problem, notes: list[str]) -> _Rows:
    """Leave out the rows without a text or a label, and say which they are."""
    kept: list[int] = []
    skipped: dict[str, list[int]] = {"text": [], "label": []}
    for index, number in enumerate(rows.numbers):
        if rows.texts.is_blank(index):
            skipped["text"].append(number)
        elif is_missing_label(rows.cells[index], problem):
            skipped["label"].append(number)
        else:
            kept.append(index)
    source, unit = rows.table.source, rows.table.unit
    if not kept:
        raise InputError(f"{source} has no row with both a text and a label. Check the file and its columns.")
    if rows.table.encoding in ("cp1252", "gb18030"):
        notes.append(f"{source} is read as {rows.table.encoding}. If that is wrong, set data.encoding.")
    notes += [
        f"{source}: skipped {len(numbers):,} row(s) with an empty {what} ({unit} {listing(numbers)})."
        for what, numbers in skipped.items()
        if numbers
    ]
    return _Rows(rows.table, [rows.numbers[i] for i in kept], rows.texts.take(kept), [rows.cells[i] for i in kept])


def _is_unlabelled(rows: _Rows, labels: Labels) -> bool:
    """No labels, or one placeholder such as -1 in every row."""
    keys = {label_key(cell) for cell in rows.cells if not is_empty(cell) and cell != []}
    return not keys or (len(keys) == 1 and keys <= {"-1", "?", "-"} - labels.positions.keys())


def _overlap_note(train_keys: set[str], rows: _Rows) -> list[str]:
    shared = [number for number, key in zip(rows.numbers, rows.texts.keys(), strict=True) if key in train_keys]
    note = (
        f"{rows.table.source}: {len(shared):,} of {len(rows.numbers):,} texts are also in the training data "
        f"({rows.table.unit} {listing(shared)}), which flatters the score on this file."
    )
    return [note] if shared else []


def read_text_dataset(data: TextData) -> Dataset:
    chosen = Columns(data.text or (), data.label)
    layout = find_layout(data, ReadOptions(data.encoding, data.header, header_names(chosen)))
    table = layout.splits["train"]()
    columns = training_columns(table, chosen)
    notes = [f"Columns: text {' + '.join(map(repr, columns.text))}, label {columns.label!r}."]
    rows = _read_rows(table, columns, columns)
    problem = data.problem or infer_problem(rows.cells, table.source)
    rows = _usable(rows, problem, notes)
    labels = learn_labels(rows.cells, problem, table.source, rows.place, data.label_separator, layout.class_names)
    splits = {"train": rows.encode(labels)}
    keys = rows.texts.keys()

    problems = Problems()
    for name in [name for name in ("dev", "test") if name in layout.splits]:
        with problems.collect():
            other = _read_rows(layout.splits[name](), columns, Columns())
            if name == "test" and _is_unlabelled(other, labels):
                notes.append(f"{other.table.source} has no labels, so it is not scored.")
                continue
            other = _usable(other, problem, notes)
            splits[name] = other.encode(labels)
            notes += _overlap_note(set(keys), other)
    problems.raise_if_any()

    held_out = "dev" not in splits
    if held_out:
        whole = splits["train"]
        train, dev = hold_out(keys, whole.targets, problem, data.dev_fraction, table.source)
        splits.update(train=whole.take(train), dev=whole.take(dev))
        notes.append(f"There is no dev file, so {len(dev):,} of the {len(whole):,} training rows are held out.")
    return Dataset(splits["train"], splits["dev"], splits.get("test"), labels, columns, tuple(notes), held_out)


def _options(source: Source, plain_lines: bool) -> ReadOptions:
    return ReadOptions(source.encoding, None, header_names(source.trained_on, source.chosen), plain_lines)


def read_texts(source: Source, block_rows: int) -> Iterator[Texts]:
    with open_table(source.path, _options(source, plain_lines=len(source.trained_on.text) == 1)) as table:
        text, _ = locate_columns(table, source.trained_on, source.chosen)
        while block := list(islice(table.rows, block_rows)):
            yield _gather(table, block, text, None).texts


def read_labelled_texts(source: Source, labels: Labels) -> tuple[Split, list[str]]:
    notes: list[str] = []
    with open_table(source.path, _options(source, plain_lines=False)) as table:
        rows = _read_rows(table, source.trained_on, source.chosen)
    if _is_unlabelled(rows, labels):
        raise InputError(
            f"{table.source} has no labels to score against (training had them in {source.trained_on.label!r}). "
            "Name the column with --label-column, or use cls_core.predict."
        )
    return _usable(rows, labels.problem, notes).encode(labels), notes
