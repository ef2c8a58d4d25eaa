"""From the files' rows to a dataset: scored rows apart from trained ones, and whatever split is missing held out."""

from collections.abc import Hashable, Iterator

import numpy as np

from cls_core.config.sections import TextData
from cls_core.data.dataset import Dataset, Split
from cls_core.data.dates import read_times
from cls_core.data.labels import describe_targets, unseen_notes
from cls_core.data.near_duplicates import find_groups, first_equal
from cls_core.data.reading import read_files, scored_split
from cls_core.data.rows import Rows
from cls_core.data.splitting import hold_out
from cls_core.runtime.errors import InputError, listing
from cls_core.runtime.values import is_empty
from cls_core.scoring.problem import Problem
from cls_core.scoring.spelling import label_key

_SAMPLE_CHARACTERS = 90


def _group_values(rows: Rows) -> list[Hashable] | None:
    """A row with an empty cell is in no group."""
    cells = rows.extras.get("group")
    return None if cells is None else [None if is_empty(cell) else label_key(str(cell)) for cell in cells]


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


def _training_split(rows: Rows, problem: Problem, data: TextData) -> Split:
    groups = find_groups(rows.texts, _group_values(rows)) if data.split_version > 1 else first_equal(rows.texts.keys())
    times = read_times(rows.extras["time"], rows.place) if "time" in rows.extras else None
    return Split(
        rows.texts, problem.encode(rows.cells, rows.place), groups, rows.weights(), times, np.array(rows.numbers)
    )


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
    read = read_files(data)
    files, problem = read.rows, read.problem
    notes: list[str] = []
    if data.split_version > 1:
        files = _separated(files, notes)
        folded = [files["dev"]] if data.fold_dev and "dev" in files and problem.names else []
        if folded or files["train"] is not read.rows["train"]:
            problem = read.learn(files["train"], *folded)
    splits = {"train": _training_split(files["train"], problem, data)}
    for name in [name for name in ("dev", "test") if name in files]:
        problem = problem.meeting(files[name].cells)
        splits[name] = scored_split(files[name], problem, first_group=len(splits["train"]))

    shown = [describe_targets(problem, splits["train"].targets), *_samples(splits["train"], problem)]
    notes += unseen_notes(problem, splits) + _hold_out_missing(splits, problem, data, files["train"].table.source)
    train, dev, test, aside = splits["train"], splits["dev"], splits.get("test"), splits.get("aside")
    dataset = Dataset(train, dev, test, problem, read.columns, (), "dev" not in files, aside)
    return dataset.with_notes([*read.notes, *shown, *notes])
