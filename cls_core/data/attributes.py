"""Short categorical and numeric columns beside the text, which reach the head as numbers of their own."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cls_core.runtime.errors import InputError
from cls_core.runtime.values import as_number, is_number
from cls_core.scoring.spelling import Place, label_key

_MOST_CATEGORIES, _LONGEST_CATEGORY, _ROWS_PER_CATEGORY = 200, 30, 5
_INTERVALS = 16
_MISSING = frozenset({"", "-", "?", "n/a", "na", "nan", "none", "null", "#n/a"})


def _key(cell: str) -> str:
    return " ".join(label_key(cell).casefold().split())


def _is_finite(key: str) -> bool:
    return is_number(key) and math.isfinite(as_number(key))


def _numbers(keys: Sequence[str]) -> list[float]:
    """Empty unless every filled cell is one."""
    filled = [key for key in keys if key not in _MISSING]
    return list(map(as_number, filled)) if all(map(_is_finite, filled)) else []


def is_attribute(cells: Sequence[str]) -> bool:
    """Whether a column holds numbers, or a few short values over and over."""
    keys = list(filter(None, map(_key, cells)))
    kinds = set(keys)
    are_few = 0 < len(kinds) <= min(_MOST_CATEGORIES, len(keys) / _ROWS_PER_CATEGORY)
    return bool(_numbers(keys)) or (are_few and max(map(len, kinds)) <= _LONGEST_CATEGORY)


@dataclass(frozen=True)
class Attribute:
    """A column of `categories`, or one of numbers with some of their quantiles as `knots`."""

    name: str
    # Its place among the text columns.
    position: int
    categories: tuple[str, ...] = ()
    knots: tuple[float, ...] = ()

    @classmethod
    def learn(cls, name: str, position: int, cells: Sequence[str]) -> Self:
        keys = list(filter(None, map(_key, cells)))
        if len(set(numbers := _numbers(keys))) > 1:
            knots = np.unique(np.quantile(numbers, np.linspace(0, 1, _INTERVALS + 1), method="nearest"))
            return cls(name, position, knots=tuple(knots.tolist()))
        return cls(name, position, tuple(sorted(key for key, _ in Counter(keys).most_common(_MOST_CATEGORIES))))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["name"], stored["position"], tuple(stored["categories"]), tuple(stored["knots"]))

    @property
    def width(self) -> int:
        return len(self.knots or self.categories)

    def words(self, cell: str) -> str:
        """For the encoder to read. A value has one spelling, whichever format brought it."""
        key = _key(cell)
        if self.knots:
            key = f"{as_number(key):g}" if _is_finite(key) else ""
        return f"{self.name}: {key}" if key else ""

    def vectors(self, cells: Sequence[str], place: Place) -> np.ndarray:
        """A category is one-hot. A number fills each interval that it has passed, and a last flag marks a blank."""
        keys = list(map(_key, cells))
        if not self.knots:
            columns = {category: column for column, category in enumerate(self.categories)}
            return np.eye(self.width + 1, self.width, dtype=np.float32)[[columns.get(key, -1) for key in keys]]
        for row, key in enumerate(keys):
            if key not in _MISSING and not _is_finite(key):
                raise InputError(f"{place(row)}: {self.name} is {cells[row][:40]!r}. Give a number, or leave it empty.")
        values = np.array([math.nan if key in _MISSING else as_number(key) for key in keys]).reshape(-1, 1)
        passed = np.nan_to_num(((values - self.knots[:-1]) / np.diff(self.knots)).clip(0, 1), nan=0.5)
        # The least and the greatest number are then a little further apart than two categories.
        return np.hstack([passed * 2 / (self.width - 1) ** 0.5, np.isnan(values)]).astype(np.float32)
