"""Reads the files that a config names, and a file that a model is to predict on or be scored on."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from cls_core.config.sections import Column, Data, TextData
from cls_core.data.columns import Positions, header_names, locate_columns, require_column, training_columns
from cls_core.data.dataset import Columns, Split
from cls_core.data.formats.table import ReadOptions, Row, Table
from cls_core.data.label_cells import read_cells
from cls_core.data.label_forms import infer_kind
from cls_core.data.labels import learn_problem, no_label_marks, require_known_label, unseen_notes, without_marks
from cls_core.data.layout import find_layout, open_table
from cls_core.data.near_duplicates import find_groups
from cls_core.data.opinions import one_row_per_text, tallied, with_blanks_settled
from cls_core.data.outliers import describe_outliers
from cls_core.data.rows import Rows, gather, read_rows
from cls_core.data.text_checks import find_attributes, giveaway_notes, has_html, refuse_file_names
from cls_core.data.texts import Texts
from cls_core.runtime.errors import InputError, Problems, listing
from cls_core.runtime.values import is_empty
from cls_core.scoring.classes import Classes
from cls_core.scoring.kinds import PROBLEMS
from cls_core.scoring.problem import Problem
from cls_core.scoring.spelling import label_key

# A list of 0s and 1s in a column of such a name is votes, and not one flag for each label.
_VOTES = re.compile("vote|annotat|rater|judg", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A file or folder to predict on or score, and how to read it."""

    path: str | Path
    trained_on: Columns
    chosen: Columns
    encoding: str | None = None
    # The model's problem, and the data section that it was trained with.
    problem: Problem | None = None
    data: Data | None = None
    # Columns whose cells stay with the texts, and the option that names them.
    keep: Sequence[Column] = ()
    kept_by: str = "--keep"


def _label_keys(problem: Problem | None) -> frozenset[str]:
    return frozenset(problem.positions if isinstance(problem, Classes) else ())


def _with_plain_cells(rows: Rows, kind: str | None, data: TextData, label: object, notes: list[str]) -> Rows:
    """Each cell becomes a label or a list of them. `label` is the name of their column."""
    is_named_votes = isinstance(label, str) and bool(_VOTES.search(label))
    rows = one_row_per_text(rows.with_cells(read_cells(rows, kind, data.blanks, is_named_votes)))
    return tallied(rows, kind, data.soft_labels, notes)


def _labelled_like(
    rows: Rows, problem: Problem, data: TextData, label: object, notes: list[str], may_ask: bool = True
) -> Rows | None:
    """Another file's rows, with labels in the training file's form. None if it has no labels."""
    rows = _with_plain_cells(rows, problem.kind, data, label, notes)
    cells: Sequence[Any] = without_marks(rows.cells, data.no_label, problem)
    if all(is_empty(cell) or cell == [] for cell in cells):
        return None
    if problem.takes_several and (may_ask or data.blanks):
        cells = with_blanks_settled(cells, data.blanks, rows.table.source)
    return rows.with_cells(cells)


def scored_split(rows: Rows, problem: Problem) -> Split:
    groups = find_groups(rows.texts, rows.group_values() if "group" in rows.extras else None)
    return Split(rows.texts, problem.encode(rows.cells, rows.place), groups, rows.weights())


@dataclass(frozen=True)
class Files:
    """The usable rows of each file that a config names, before anything is moved between them."""

    rows: dict[str, Rows]
    columns: Columns
    # Of the training file's rows.
    problem: Problem
    # Finds the problem of other rows in the same way.
    learn: Callable[..., Problem]
    notes: list[str]
    # The training file's rows that have no label.
    unlabelled: Rows


def _training_rows(rows: Rows, data: TextData, label: object, notes: list[str]) -> tuple[Rows, type[Problem]]:
    rows = _with_plain_cells(rows, data.problem, data, label, notes)
    source, cells = rows.table.source, rows.cells
    # Any number is a fair target, and any other cell is named when the targets are read.
    is_plain = data.problem == "regression" and data.no_label is None
    if marks := set() if is_plain else no_label_marks(cells, data.no_label, source):
        cells = [None if not isinstance(cell, list) and label_key(cell) in marks else cell for cell in cells]
    kind = PROBLEMS[data.problem or infer_kind(cells, source)]
    cells = with_blanks_settled(cells, data.blanks, source) if kind.takes_several else cells
    return rows.with_cells(cells), kind


def named_columns(data: TextData) -> tuple[Columns, dict[str, Column], ReadOptions]:
    """The text and label columns that a config names, its further ones by their key, and how to read its files."""
    chosen = Columns(data.text or (), data.label)
    extras = {key: column for key in ("group", "time", "weight") if (column := getattr(data, key)) is not None}
    options = ReadOptions(
        data.encoding, data.header, header_names(chosen, Columns(tuple(extras.values()))), sheet=data.sheet
    )
    return chosen, extras, options


def read_files(data: TextData, keep_cells: bool = False) -> Files:
    chosen, extras, options = named_columns(data)
    notes: list[str] = []
    with find_layout(data) as layout:
        table = layout.splits["train"](options)
        columns, positions = training_columns(table, chosen, extras)
        refuse_file_names(table, positions, is_named=bool(chosen.text))
        notes += giveaway_notes(table, positions)
        if has_html(table, positions) if data.html is None else data.html:
            columns, positions = replace(columns, html=True), replace(positions, html=True)
            notes.append("Texts with HTML tags are read without them, also by the model (see data.html).")
        if attributes := find_attributes(table, positions, data.attributes):
            columns, positions = replace(columns, attributes=attributes), replace(positions, attributes=attributes)
            kinds = [f"{a.name} ({'a number' if a.knots else f'{a.width} categories'})" for a in attributes]
            notes.append(f"These columns count apart from the text: {listing(kinds, 30)} (see data.attributes).")
        everything, kind = _training_rows(read_rows(table, positions, keep_cells), data, columns.label, notes)
        train = everything.usable(kind, notes)
        unlabelled = everything.take([]) if train is everything else everything.unlabelled(kind)

        def learn(*parts: Rows) -> Problem:
            cells = [cell for part in parts for cell in part.cells]
            return learn_problem(cells, kind.kind, table.source, parts[0].place, data, layout.class_names)

        files, problem, problems = {"train": train}, learn(train), Problems()
        for name in [name for name in ("dev", "test") if name in layout.splits]:
            with problems.collect():
                other = layout.splits[name](replace(options, known_labels=_label_keys(problem)))
                found = read_rows(other, locate_columns(other, columns, Columns(), extras), keep_cells)
                if labelled := _labelled_like(found, problem, data, columns.label, notes):
                    files[name] = labelled.usable(kind, notes)
                elif name == "dev":
                    problems.add(f"{other.source} has no labels. Add them, or remove the file.")
                else:
                    notes.append(f"{other.source} has no labels, so it is not scored.")
        problems.raise_if_any()
    read = [f"Read {name}: {rows.table.describe()}." for name, rows in files.items()]
    named = "".join(f", {key} {column!r}" for key, column in extras.items())
    read.append(f"Columns: text {' + '.join(map(repr, columns.text))}, label {columns.label!r}{named}.")
    return Files(files, columns, problem, learn, read + notes, unlabelled)


def _options(source: Source, labelled: bool) -> ReadOptions:
    plain_lines = not labelled and len(source.trained_on.text) == 1
    names, sheet = header_names(source.trained_on, source.chosen), getattr(source.data, "sheet", None)
    return ReadOptions(source.encoding, None, names, plain_lines, sheet=sheet, known_labels=_label_keys(source.problem))


def _kept(table: Table, source: Source) -> dict[str, int]:
    positions = (require_column(table, column, source.kept_by) for column in source.keep)
    return {str(table.name_of(position)): position for position in positions}


def _locate(table: Table, source: Source) -> Positions:
    group = getattr(source.data, "group", None)
    return locate_columns(table, source.trained_on, source.chosen, {} if group is None else {"group": group})


def read_blocks(source: Source, block_rows: int) -> Iterator[tuple[Table, Positions, list[Row]]]:
    """Of a file that need not have labels."""
    with open_table(source.path, _options(source, labelled=False)) as table:
        positions = _locate(table, source)
        while block := list(islice(table.rows, block_rows)):
            yield table, positions, block


def read_texts(source: Source, block_rows: int) -> Iterator[Texts]:
    for table, positions, block in read_blocks(source, block_rows):
        rows = gather(table, block, replace(positions, label=None, extras=_kept(table, source)))
        yield replace(rows.texts, kept=rows.extras)


def read_unlabelled(source: Source) -> Rows:
    """Any labels in the file are not read."""
    with open_table(source.path, _options(source, labelled=False)) as table:
        return read_rows(table, replace(_locate(table, source), label=None))


def read_labelled_texts(source: Source, problem: Problem) -> tuple[Split, Problem, list[str]]:
    notes: list[str] = []
    with open_table(source.path, _options(source, labelled=True)) as table:
        kept = _kept(table, source)
        found = read_rows(table, _locate(table, source), keep_cells=bool(kept))
    found = replace(found, texts=replace(found.texts, kept={name: found.column(at) for name, at in kept.items()}))
    data = source.data if isinstance(source.data, TextData) else TextData()
    # There is nobody to ask, so blank rows count as they did in training, and the notes say so.
    blank = sum(cell == [] or (cell is not None and is_empty(cell)) for cell in found.cells)
    if blank and problem.takes_several and data.blanks != "unlabelled":
        notes.append(f"{table.source}: {blank:,} blank row(s) are scored as having no label.")
    rows = _labelled_like(found, problem, data, source.trained_on.label, notes, may_ask=False)
    if rows is None:
        raise InputError(
            f"{table.source} has no labels to score against (training had them in {source.trained_on.label!r}). "
            "Name the column with --label-column, or use clstune predict."
        )
    rows = rows.usable(type(problem), notes)
    problem = problem.meeting(rows.cells)
    split = scored_split(rows, problem)
    require_known_label(split, problem, table.source)
    if not problem.names and (outliers := describe_outliers(split.targets, "target", rows.place)):
        notes.append(outliers)
    return split, problem, notes + unseen_notes(problem, {"scored": split})


def records_of(split: Split, name: str, data: TextData, columns: Columns, problem: Problem) -> list[dict[Any, Any]]:
    """The rows of a dataset's dev or test split as their file has them, by column. `name` says whose file that is."""
    rows = read_files(data.model_copy(update={"text": columns.text, "label": columns.label}), keep_cells=True).rows[
        name
    ]
    index_of = {number: index for index, number in enumerate(rows.numbers)}
    records = list(
        map(rows.record, range(len(rows)) if split.lines is None else map(index_of.__getitem__, split.lines.tolist()))
    )
    # Where a text has a row for each annotator, one row stands for their vote.
    for record, target in zip(records, split.targets, strict=True) if "annotator" in rows.extras else ():
        record.update({} if isinstance(columns.label, tuple) else {columns.label: problem.spell(target)})  # type: ignore[dict-item]
    return records
