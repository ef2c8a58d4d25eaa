"""Labelled data in the form that the loop takes, whatever the task."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from cls_core.config.schema import Column
from cls_core.runtime.files import digest
from cls_core.scoring.problem import Labels

# What people call each split.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "dev": ("dev", "val", "valid", "validation", "eval"),
    "test": ("test", "testing"),
}


class Inputs(Protocol):
    """The things to classify: texts, pairs or nodes."""

    def __len__(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Equal for equal content."""

    def take(self, indices: Sequence[int] | np.ndarray) -> Self: ...

    def joined(self, other: Self) -> Self: ...

    def is_blank(self, index: int) -> bool:
        """Whether there is nothing to predict from."""

    def describe(self, index: int) -> str:
        """One input, for a person to read."""

    def identify(self, index: int) -> dict[str, Any]:
        """Fields that tell which input a prediction belongs to, where its position does not."""


@dataclass(frozen=True)
class Split:
    inputs: Inputs
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.inputs.fingerprint, array_digest(self.targets)])

    def take(self, indices: np.ndarray) -> Split:
        return Split(self.inputs.take(indices), self.targets[indices])

    def joined(self, other: Split) -> Split:
        return Split(self.inputs.joined(other.inputs), np.concatenate([self.targets, other.targets]))


@dataclass(frozen=True)
class Columns:
    """Where the training file had its inputs and labels. Prediction looks there first."""

    text: tuple[Column, ...] = ()
    label: Column | None = None


@dataclass(frozen=True)
class Dataset:
    train: Split
    dev: Split
    test: Split | None
    labels: Labels
    columns: Columns = field(default_factory=Columns)
    # What the user should know about this data before training.
    notes: tuple[str, ...] = ()
    dev_is_held_out: bool = False

    @property
    def fingerprints(self) -> dict[str, str | None]:
        return {
            "train": self.train.fingerprint,
            "dev": self.dev.fingerprint,
            "test": self.test.fingerprint if self.test else None,
            "labels": digest([str(name) for name in self.labels.names]),
        }

    def summary(self) -> str:
        test = f"{len(self.test):,} test" if self.test else "no test"
        kind = self.labels.problem.replace("_", "-")
        kind += f", {len(self.labels.names):,} labels" if self.labels.names else ""
        return f"{len(self.train):,} train, {len(self.dev):,} dev and {test} rows; {kind}"

    def without_test(self) -> Dataset:
        return replace(self, test=None)

    def with_notes(self, notes: Sequence[str]) -> Dataset:
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, *notes])))


def array_digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]
