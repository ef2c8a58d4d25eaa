"""From a config's data section to checked splits of texts, and from a file to a model's inputs."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.sections import Data, TextData
from cls_core.data.columns import header_names, locate_columns, training_columns
from cls_core.data.dataset import Columns, Dataset, Split
from cls_core.data.dates import read_times
from cls_core.data.formats.table import ReadOptions
from cls_core.data.label_forms import infer_kind, plain_cells
from cls_core.data.labels import describe_targets, learn_problem, no_label_marks, unseen_notes, without_marks
from cls_core.data.layout import find_layout, open_table
from cls_core.data.near_duplicates import find_groups, first_equal
from cls_core.data.rows import Rows, gather, read_rows
from cls_core.data.splitting import hold_out
from cls_core.data.texts import Texts
from cls_core.runtime.errors import InputError, Problems, listing
from cls_core.runtime.values import is_empty
from cls_core.scoring.classes import Classes
from cls_core.scoring.kinds import PROBLEMS
from cls_core.scoring.problem import Problem
from cls_core.scoring.spelling import label_key, numbers

_SAMPLE_CHARACTERS = 90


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


def _label_keys(problem: Problem | None) -> frozenset[str]:
    return frozenset(problem.positions if isinstance(problem, Classes) else ())


def _group_values(rows: Rows) -> list[Hashable] | None:
    """A row with an empty cell is in no group."""
    cells = rows.extras.get("group")
    return None if cells is None else [None if is_empty(cell) else label_key(str(cell)) for cell in cells]


def _labelled_like(rows: Rows, problem: Problem, no_label: Sequence[Any] | None) -> Rows | None:
    """Another file's rows, with labels in the training file's form. None if it has no labels."""
    cells = without_marks(plain_cells(rows.cells, problem.kind), no_label, problem)
    return rows.with_cells(cells) if any(not is_empty(cell) and cell != [] for cell in cells) else None


def _apart_from(rows: Rows, later: Rows, name: str, notes: list[str]) -> Rows:
    """Leave out what a later split holds too, since a score on rows that were trained or chosen on flatters."""
    texts, groups = set(later.texts.keys()), set(_group_values(later) or ()) - {None}
    shared = np.array([key in texts for key in rows.texts.keys()], dtype=bool)  # noqa: SIM118
    if groups and (values := _group_values(rows)):
        shared |= np.array([value in groups for value in values], dtype=bool)
    if shared.any():
        what = "text or group" if groups else "text"
        notes.append(
            f"{rows.table.source}: left out {shared.sum():,} row(s) whose {what} is also in the {name} data "
            f"({rows.places(np.flatnonzero(shared))})."
        )
    return rows.take(np.flatnonzero(~shared))


def _separated(files: dict[str, Rows], notes: list[str]) -> dict[str, Rows]:
    """Test keeps all its rows, and dev all those that test lacks."""
    train, dev, test = (files.get(name) for name in ("train", "dev", "test"))
    assert train is not None
    if test:
        train, dev = _apart_from(train, test, "test", notes), dev and _apart_from(dev, test, "test", notes)
        if not train:
            raise InputError(f"Every row of {train.table.source} is also in {test.table.source}. Give other test rows.")
    own_notes: list[str] = []
    if dev and (rest := _apart_from(train, dev, "dev", own_notes)):
        train = rest
        notes += own_notes
    elif "dev" in files:
        dev = None
        notes.append(f"{files['dev'].table.source} only repeats another split, so it is not used.")
    return {name: rows for name, rows in {"train": train, "dev": dev, "test": test}.items() if rows}


def _weights(rows: Rows) -> np.ndarray | None:
    if "weight" not in rows.extras:
        return None
    weights = numbers(rows.extras["weight"], rows.place, "weight")
    if weights.min() < 0 or not weights.any():
        raise InputError(f"{rows.place(int(weights.argmin()))}: weights must be 0 or more, and not all 0. Mend them.")
    return weights


def _training_split(rows: Rows, problem: Problem, data: TextData) -> Split:
    groups = find_groups(rows.texts, _group_values(rows)) if data.split_version > 1 else first_equal(rows.texts.keys())
    times = read_times(rows.extras["time"], rows.place) if "time" in rows.extras else None
    return Split(rows.texts, problem.encode(rows.cells, rows.place), groups, _weights(rows), times)


def _scored_split(rows: Rows, problem: Problem, first_group: int = 0) -> Split:
    groups = first_group + first_equal(rows.texts.keys())
    return Split(rows.texts, problem.encode(rows.cells, rows.place), groups, _weights(rows))


def _hold_out_missing(splits: dict[str, Split], problem: Problem, data: TextData, source: str) -> list[str]:
    """Cut test, if asked for, and dev out of train. Returns notes."""
    notes = []
    for name, fraction in (("test", data.test_fraction), ("dev", data.dev_fraction)):
        if name in splits or (name == "test" and not fraction):
            continue
        whole = splits["train"]
        kept, held = hold_out(whole, problem, fraction, source, spare_rare=data.split_version > 1)
        splits.update({"train": whole.take(kept), name: whole.take(held)})
        which = "" if whole.times is None else "the latest "
        notes.append(
            f"There is no {name} file, so {which}{len(held):,} of the {len(whole):,} training rows are held out."
        )
        if len(between := np.setdiff1d(np.arange(len(whole)), np.concatenate([kept, held]))):
            fate = "are trained on only together with dev" if name == "dev" else "are left out"
            notes.append(f"{len(between):,} earlier row(s) share a group or a text with those, and {fate}.")
            splits.update({"aside": whole.take(between)} if name == "dev" else {})
        in_held, in_kept = (problem.support(splits[part].targets) for part in (name, "train"))
        if absent := [label for label, rows in zip(problem.names, in_held, strict=True) if not rows]:
            reason = "With too few rows to split" if whole.times is None else "With no rows among the latest"
            notes.append(f"{reason}, these classes stay in train and have no {name} rows: {listing(absent)}.")
        if late := [label for label, rows in zip(problem.names, in_kept, strict=True) if not rows]:
            notes.append(f"These classes have no rows before the {name} rows: {listing(late)}.")
    return notes


def _samples(split: Split, problem: Problem) -> Iterator[str]:
    for row in dict.fromkeys((0, len(split) - 1)):
        text = split.inputs.describe(row)
        shown = text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:_SAMPLE_CHARACTERS]}..."
        yield f"Sample: {shown!r} -> {problem.spell(split.targets[row])!r}"


def read_text_dataset(data: TextData) -> Dataset:
    chosen = Columns(data.text or (), data.label)
    extras = {key: column for key in ("group", "time", "weight") if (column := getattr(data, key)) is not None}
    notes: list[str] = []
    known_names = header_names(chosen, Columns(tuple(extras.values())))
    options = ReadOptions(data.encoding, data.header, known_names, sheet=data.sheet)
    with find_layout(data) as layout:
        table = layout.splits["train"](options)
        columns, positions = training_columns(table, chosen, extras, by_content=data.split_version > 1)
        rows, source = read_rows(table, positions), table.source
        cells = plain_cells(rows.cells, data.problem)
        marks = (
            set()
            if data.problem == "regression" and data.no_label is None
            else no_label_marks(cells, data.no_label, source)
        )
        cells = [None if marks and not isinstance(cell, list) and label_key(cell) in marks else cell for cell in cells]
        kind = PROBLEMS[data.problem or infer_kind(cells, source)]
        files = {"train": rows.with_cells(cells).usable(kind, notes, data.split_version == 1)}

        def learn(*parts: Rows) -> Problem:
            cells = [cell for part in parts for cell in part.cells]
            return learn_problem(cells, kind.kind, source, parts[0].place, data, layout.class_names)

        problem, problems = learn(files["train"]), Problems()
        for name in [name for name in ("dev", "test") if name in layout.splits]:
            with problems.collect():
                other = layout.splits[name](replace(options, known_labels=_label_keys(problem)))
                found = read_rows(other, locate_columns(other, columns, Columns(), extras))
                if labelled := _labelled_like(found, problem, data.no_label):
                    files[name] = labelled.usable(kind, notes, data.split_version == 1)
                elif name == "dev":
                    problems.add(f"{other.source} has no labels. Add them, or remove the file.")
                else:
                    notes.append(f"{other.source} has no labels, so it is not scored.")
        problems.raise_if_any()

    read = [f"Read {name}: {found.table.describe()}." for name, found in files.items()]
    if data.split_version > 1:
        before, files = files["train"], _separated(files, notes)
        folded = [files["dev"]] if data.fold_dev and "dev" in files and problem.names else []
        problem = learn(files["train"], *folded) if folded or files["train"] is not before else problem
    splits = {"train": _training_split(files["train"], problem, data)}
    for name in [name for name in ("dev", "test") if name in files]:
        problem = problem.meeting(files[name].cells)
        splits[name] = _scored_split(files[name], problem, first_group=len(splits["train"]))

    named = "".join(f", {key} {column!r}" for key, column in extras.items())
    read.append(f"Columns: text {' + '.join(map(repr, columns.text))}, label {columns.label!r}{named}.")
    read += [describe_targets(problem, splits["train"].targets), *_samples(splits["train"], problem)]
    notes += unseen_notes(problem, splits) + _hold_out_missing(splits, problem, data, source)
    train, dev, test, aside = splits["train"], splits["dev"], splits.get("test"), splits.get("aside")
    return Dataset(train, dev, test, problem, columns, (), "dev" not in files, aside).with_notes(read + notes)


def _options(source: Source, labelled: bool) -> ReadOptions:
    plain_lines = not labelled and len(source.trained_on.text) == 1
    names, sheet = header_names(source.trained_on, source.chosen), getattr(source.data, "sheet", None)
    return ReadOptions(source.encoding, None, names, plain_lines, sheet=sheet, known_labels=_label_keys(source.problem))


def read_texts(source: Source, block_rows: int) -> Iterator[Texts]:
    with open_table(source.path, _options(source, labelled=False)) as table:
        positions = locate_columns(table, source.trained_on, source.chosen).without_label()
        while block := list(islice(table.rows, block_rows)):
            yield gather(table, block, positions).texts


def read_labelled_texts(source: Source, problem: Problem) -> tuple[Split, Problem, list[str]]:
    notes: list[str] = []
    with open_table(source.path, _options(source, labelled=True)) as table:
        found = read_rows(table, locate_columns(table, source.trained_on, source.chosen))
    rows = _labelled_like(found, problem, getattr(source.data, "no_label", None))
    if rows is None:
        raise InputError(
            f"{table.source} has no labels to score against (training had them in {source.trained_on.label!r}). "
            "Name the column with --label-column, or use cls_core.predict."
        )
    rows = rows.usable(type(problem), notes)
    problem = problem.meeting(rows.cells)
    split = _scored_split(rows, problem)
    return split, problem, notes + unseen_notes(problem, {"scored": split})
