"""Labelled data in the form that the loop takes, whatever the task."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from cls_core.config.sections import Column
from cls_core.data.attributes import Attribute
from cls_core.runtime.errors import printable
from cls_core.runtime.files import digest
from cls_core.scoring.problem import Problem

# Rows sorted by length together, and so the rows that `predict` holds in memory.
BLOCK_ROWS = 4096
# What people call each split.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "dev": ("dev", "val", "valid", "validation", "eval"),
    "test": ("test", "testing"),
}


# The optional columns of a split, each with how its other rows give the value of a row that lacks one.
_FILLERS: dict[str, Callable[[np.ndarray], Any]] = {
    # The mean, so that the unit of the weights changes nothing.
    "weights": np.mean,
    # Without a time, a row comes before all others.
    "times": lambda _: -np.inf,
    "lines": lambda _: 0,
    "soft": lambda _: np.nan,
}


class Inputs(Protocol):
    """The things to classify: texts, pairs or nodes."""

    def __len__(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Equal for equal content."""

    def take(self, indices: Sequence[int] | np.ndarray) -> Self: ...

    def joined(self, other: Self) -> Self: ...

    def keys(self) -> list[str]:
        """Equal for inputs that are the same to a model."""

    def is_blank(self, index: int) -> bool:
        """Whether there is nothing to predict from."""

    def describe(self, index: int) -> str:
        """One input, for a person to read."""

    def identify(self, index: int) -> dict[str, Any]:
        """Fields that tell which input a prediction belongs to, where its position does not."""


@dataclass(frozen=True)
class Split:
    """Rows with their targets."""

    inputs: Inputs
    targets: np.ndarray
    # Rows with equal numbers stay on one side of every split: repeats of a text, or one customer's rows.
    groups: np.ndarray
    weights: np.ndarray | None = None
    # In seconds. Where they are known, a model is only ever scored on rows later than those it has seen.
    times: np.ndarray | None = None
    # Each row's number in its file.
    lines: np.ndarray | None = None
    # What to train towards in place of the targets, such as a teacher's probabilities.
    soft: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def fingerprint(self) -> str:
        arrays = [array for array in (self.targets, self.weights, self.soft) if array is not None]
        return digest([self.inputs.fingerprint, *map(array_digest, arrays)])

    def take(self, indices: np.ndarray) -> Split:
        optional = {name: column[indices] for name in _FILLERS if (column := getattr(self, name)) is not None}
        return Split(self.inputs.take(indices), self.targets[indices], self.groups[indices], **optional)

    def joined(self, other: Split) -> Split:
        """It has the optional columns that this one has."""
        optional = {}
        for name, filler in _FILLERS.items():
            if (ours := getattr(self, name)) is not None:
                theirs = getattr(other, name)
                filled = np.full((len(other), *ours.shape[1:]), filler(ours)) if theirs is None else theirs
                optional[name] = np.concatenate([ours, filled])
        # Multi-label targets of dev can have further columns, for labels that train lacks.
        width = max(self.targets.shape[1:], other.targets.shape[1:])
        padding = [[(0, 0), *((0, n - s.targets.shape[1]) for n in width)] for s in (self, other)]
        return Split(
            self.inputs.joined(other.inputs),
            np.concatenate([np.pad(s.targets, pad) for s, pad in zip((self, other), padding, strict=True)]),
            np.concatenate([self.groups, other.groups]),
            **optional,
        )


@dataclass(frozen=True)
class Columns:
    """Where the training file had its inputs and labels. Prediction looks there first."""

    text: tuple[Column, ...] = ()
    # Several where each label, annotator or tag has a column of its own.
    label: Column | tuple[Column, ...] | None = None
    # Whether a text with HTML tags is read without them.
    html: bool = False
    # Those of the text columns that hold categories or numbers.
    attributes: tuple[Attribute, ...] = ()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        label = stored["label"]
        label = tuple(label) if isinstance(label, list) else label
        attributes = tuple(map(Attribute.from_json, stored.get("attributes", ())))
        return cls(tuple(stored["text"]), label, stored.get("html", False), attributes)

    @property
    def is_pair(self) -> bool:
        return len(self.text) == 2 and not self.attributes

    @property
    def attribute_width(self) -> int:
        return sum(attribute.width for attribute in self.attributes)


@dataclass(frozen=True)
class Pool:
    """Inputs without labels, in a fixed random order, so that the first of them are a fair sample."""

    inputs: Inputs
    # The group of known rows that each is a near-duplicate or a member of, or -1.
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.groups)

    def open_to(self, trained_groups: np.ndarray) -> np.ndarray:
        """The rows that a run may use: none that is tied to a row which it does not train on."""
        return np.flatnonzero((self.groups < 0) | np.isin(self.groups, trained_groups))


@dataclass(frozen=True)
class Dataset:
    """Everything that was read for one training."""

    train: Split
    # Empty where there is nothing to evaluate on.
    dev: Split
    test: Split | None
    problem: Problem
    columns: Columns = field(default_factory=Columns)
    # What the user should know about this data before training.
    notes: tuple[str, ...] = ()
    # Whether we cut dev out of the training file.
    dev_is_held_out: bool = False
    # Earlier rows of the groups that a dev set of the latest rows holds. They are trained on only together with dev.
    excluded_rows: Split | None = None
    pool: Pool | None = None
    # Those that have been drawn, by their train and dev rows.
    samples: dict[tuple[int, int], Dataset] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def known(self) -> Split:
        """Every row but test's: train's first, then dev's. Folds and refits are sets of indices into it."""
        rows = self.train.joined(self.dev)
        return rows.joined(self.excluded_rows) if self.excluded_rows else rows

    @property
    def dev_rows(self) -> np.ndarray:
        return len(self.train) + np.arange(len(self.dev))

    @property
    def fingerprints(self) -> dict[str, str | None]:
        return {
            "train": self.train.fingerprint,
            "dev": self.dev.fingerprint,
            "test": self.test.fingerprint if self.test else None,
            "labels": digest([str(name) for name in self.problem.names]),
            **({"unlabelled": self.pool.inputs.fingerprint} if self.pool else {}),
            **({"metric": further.version} if (further := self.problem.further) and further.version else {}),
        }

    def describe(self) -> str:
        return "\n  ".join([f"Data: {self.summary()}.", *self.notes])

    def summary(self) -> str:
        test = f"{len(self.test):,} test" if self.test else "no test"
        kind = self.problem.kind.replace("_", "-")
        kind += f", {len(self.problem.names):,} labels" if self.problem.names else ""
        return f"{len(self.train):,} train, {len(self.dev):,} dev and {test} rows; {kind}"

    def only(self, rows: np.ndarray) -> Dataset:
        """Some of the known rows to train on, and nothing held out."""
        train = self.known.take(rows)
        return replace(self, train=train, dev=train.take(rows[:0]), test=None, excluded_rows=None)

    def without_test(self) -> Dataset:
        return replace(self, test=None)

    def with_notes(self, notes: Sequence[str]) -> Dataset:
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, *map(printable, notes)])))


def describe_part(part: str) -> str:
    """A key of `Dataset.fingerprints`, in words."""
    return "the metric's code" if part == "metric" else f"the {part} data"


def array_digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]
