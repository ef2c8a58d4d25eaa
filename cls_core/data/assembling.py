"""From the files' rows to a dataset: scored rows apart from trained ones, and whatever split is missing held out."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np

from cls_core.config.sections import TextData
from cls_core.data.dataset import Dataset, Split
from cls_core.data.dates import read_times
from cls_core.data.labels import describe_targets, require_known_label, unseen_notes
from cls_core.data.near_duplicates import find_groups
from cls_core.data.outliers import describe_outliers
from cls_core.data.pool import read_pool
from cls_core.data.reading import Files, read_files, scored_split
from cls_core.data.rows import Rows
from cls_core.data.splitting import hold_out
from cls_core.data.texts import Texts
from cls_core.runtime.errors import InputError, listing
from cls_core.runtime.values import is_empty
from cls_core.scoring.problem import Problem

_SAMPLE_CHARACTERS = 90


def _apart_from(rows: Rows, later: Rows, name: str, notes: list[str]) -> Rows:
    """Leave out what a later split holds too, since a score on rows that were trained or chosen on flatters."""
    texts, groups = set(later.texts.keys()), set(later.group_values()) - {None}
    shared = np.array([key in texts for key in rows.texts.keys()], dtype=bool)  # noqa: SIM118
    if groups:
        shared |= np.array([value in groups for value in rows.group_values()], dtype=bool)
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


def _known_groups(files: dict[str, Rows], data: TextData, joins_replies: bool) -> np.ndarray:
    """Of train's rows and then dev's. They hold across both files, since folds and leave-one-out mix them."""
    parts = [files[name] for name in ("train", "dev") if name in files]
    values = [value for rows in parts for value in rows.group_values()] if data.group is not None else None
    return find_groups(reduce(Texts.joined, (rows.texts for rows in parts)), values, len(parts[0]), joins_replies)


def _known_splits(files: dict[str, Rows], groups: np.ndarray, problem: Problem, data: TextData) -> dict[str, Split]:
    train, dev = files["train"], files.get("dev")
    parts = [train, dev] if dev else [train]
    splits = {}
    for name, rows, numbers in zip(("train", "dev"), parts, np.split(groups, [len(train)]), strict=False):
        problem = problem.meeting(rows.cells) if rows is dev else problem
        dates, times = rows.extras.get("time", [None]), None
        if data.time is not None:
            # A dev file that is not dated throughout counts as the latest rows.
            is_undated = rows is dev and any(map(is_empty, dates))
            times = np.full(len(rows), np.inf) if is_undated else read_times(dates, rows.place)
        targets, weights = problem.encode(rows.cells, rows.place), rows.weights()
        soft = rows.soft_targets(problem) if data.soft_labels else None
        splits[name] = Split(rows.texts, targets, numbers, weights, times, np.array(rows.numbers), soft)
    return splits


def _refuse_outliers(split: Split, rows: Rows, problem: Problem, is_trained_on: bool) -> None:
    remedy = "Mend it, or set data.outliers=keep if it is right"
    if not problem.names and (found := describe_outliers(split.targets, "target", rows.place)):
        raise InputError(f"{found} {remedy}. If it marks a missing value, name it in data.no_label.")
    if (
        is_trained_on
        and split.weights is not None
        and (found := describe_outliers(split.weights, "weight", rows.place))
    ):
        raise InputError(f"{found} {remedy}.")


def _hold_out_missing(
    splits: dict[str, Split], problem: Problem, data: TextData, source: str, spare_rare: bool
) -> list[str]:
    """Cut test, if asked for, and dev out of train. Returns notes."""
    notes = []
    for name, fraction in (("test", data.test_fraction), ("dev", data.dev_fraction)):
        if name in splits or (name == "test" and not fraction):
            continue
        whole = splits["train"]
        kept, held = hold_out(whole, problem, fraction, source, spare_rare)
        splits.update({"train": whole.take(kept), name: whole.take(held)})
        which = "" if whole.times is None else "the latest "
        notes.append(
            f"There is no {name} file, so {which}{len(held):,} of the {len(whole):,} training rows are held out."
        )
        if len(between := np.setdiff1d(np.arange(len(whole)), np.concatenate([kept, held]))):
            fate = "are trained on only together with dev" if name == "dev" else "are left out"
            notes.append(f"{len(between):,} earlier row(s) share a group or a text with those, and {fate}.")
            splits.update({"excluded_rows": whole.take(between)} if name == "dev" else {})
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


def assemble(read: Files, groups: np.ndarray, data: TextData, notes: list[str], spare_rare: bool = True) -> Dataset:
    """`groups` are those of train's and dev's rows. `spare_rare` is as in `hold_out`."""
    files, problem = read.rows, read.problem
    splits = _known_splits(files, groups, problem, data)
    for name in [name for name in ("dev", "test") if name in files]:
        problem = problem.meeting(files[name].cells)
    if "test" in files:
        splits["test"] = scored_split(files["test"], problem)
    for part, rows in files.items():
        require_known_label(splits[part], problem, rows.table.source)
        if data.outliers == "refuse":
            _refuse_outliers(splits[part], rows, problem, is_trained_on=part != "test")

    shown = [describe_targets(problem, splits["train"].targets), *_samples(splits["train"], problem)]
    notes += unseen_notes(problem, splits) + _hold_out_missing(
        splits, problem, data, files["train"].table.source, spare_rare
    )
    train, dev, test, excluded_rows = splits["train"], splits["dev"], splits.get("test"), splits.get("excluded_rows")
    if train.weights is not None and not train.weights.any():
        raise InputError(
            f"{files['train'].table.source}: the rows that are left to train on all have the weight 0. "
            "Give more rows a weight, or remove data.weight."
        )
    pool = read_pool(read, groups, data, notes)
    dataset = Dataset(train, dev, test, problem, read.columns, (), "dev" not in files, excluded_rows, pool)
    return dataset.with_notes([*read.notes, *shown, *notes])


def read_text_dataset(data: TextData, joins_replies: bool = True) -> Dataset:
    read = read_files(data)
    notes: list[str] = []
    files, problem = _separated(read.rows, notes), read.problem
    folded = [files["dev"]] if data.fold_dev and "dev" in files and problem.names else []
    if folded or files["train"] is not read.rows["train"]:
        problem = read.learn(files["train"], *folded)
    return assemble(replace(read, rows=files, problem=problem), _known_groups(files, data, joins_replies), data, notes)
