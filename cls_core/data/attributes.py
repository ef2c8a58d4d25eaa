"""Short categorical and numeric columns beside the text, which reach the head as numbers of their own."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cls_core.runtime.errors import InputError
from cls_core.runtime.values import as_number, is_number
from cls_core.scoring.spelling import THOUSANDS_OR_DECIMALS, Place, label_key

_MOST_CATEGORIES, _LONGEST_CATEGORY, _ROWS_PER_CATEGORY = 200, 30, 5
_INTERVALS = 16
_MISSING = frozenset({"", "-", "?", "n/a", "na", "nan", "none", "null", "#n/a", "#div/0!", "#value!", "#ref!", "#num!"})
# A number as people type it, perhaps with a currency, separators or a unit.
_AMOUNT = re.compile(r"[^\w\s]? ?[+-]?\d[\d.,' ]*\D{0,4}")
_MOSTLY = 0.8


def _key(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label_key(cell)).casefold().split())


def _is_finite(key: str) -> bool:
    return is_number(key) and math.isfinite(as_number(key)) and not THOUSANDS_OR_DECIMALS.fullmatch(key)


def _are_few(keys: Sequence[str]) -> bool:
    kinds = set(keys)
    return (
        0 < len(kinds) <= min(_MOST_CATEGORIES, len(keys) / _ROWS_PER_CATEGORY)
        and max(map(len, kinds)) <= _LONGEST_CATEGORY
    )


def _are_numbers(keys: Sequence[str]) -> bool:
    """Also where some are misspelt, so that those are named and the column is not silently read as text."""
    filled = [key for key in keys if key not in _MISSING]
    if not filled or all(map(_is_finite, filled)):
        return bool(filled)
    return not _are_few(keys) and sum(bool(_AMOUNT.fullmatch(key)) for key in filled) >= _MOSTLY * len(filled)


def is_attribute(cells: Sequence[str]) -> bool:
    """Whether a column holds numbers, or a few short values over and over."""
    keys = list(filter(None, map(_key, cells)))
    return _are_numbers(keys) or _are_few(keys)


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
        if _are_numbers(keys) and len(set(keys)) > 1:
            # With two more where there are too few for an interval. A cell that is no number is named when it is read.
            numbers = [as_number(key) for key in keys if _is_finite(key)]
            numbers += [0.0, 1.0] * (len(set(numbers)) < 2)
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
                raise InputError(
                    f"{place(row)}: {self.name} is {cells[row][:40]!r}. Give a plain number such as 1200.5, or "
                    "leave it empty. To train on the column as text, leave it out of data.attributes."
                )
        values = np.array([math.nan if key in _MISSING else as_number(key) for key in keys]).reshape(-1, 1)
        passed = np.nan_to_num(((values - self.knots[:-1]) / np.diff(self.knots)).clip(0, 1), nan=0.5)
        # The least and the greatest number are then a little further apart than two categories.
        return np.hstack([passed * 2 / (self.width - 1) ** 0.5, np.isnan(values)]).astype(np.float32)
