"""A table's rows as texts and raw labels, each with its place in the file."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cls_core.data.columns import Positions
from cls_core.data.formats.table import Row, Table
from cls_core.data.texts import Texts, clean_text
from cls_core.runtime.errors import InputError
from cls_core.runtime.values import is_empty
from cls_core.scoring.problem import Problem
from cls_core.scoring.single_label import SingleLabel
from cls_core.scoring.spelling import label_key, numbers

_ALL = "all cells"


@dataclass(frozen=True)
class Rows:
    """Columns of equal length."""

    table: Table
    numbers: list[int]
    texts: Texts
    cells: Sequence[Any]
    # The cells of further columns, by the key that names each, and under `shares` the rows' soft labels.
    extras: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        return self.table.place(self.numbers[index])

    def places(self, indices: Iterable[int]) -> str:
        return self.table.places([self.numbers[index] for index in indices])

    def take(self, indices: Sequence[int] | np.ndarray) -> "Rows":
        chosen = np.asarray(indices, dtype=int).tolist()
        if len(chosen) == len(self):
            return self
        numbers, cells = [self.numbers[index] for index in chosen], [self.cells[index] for index in chosen]
        extras = {key: [column[index] for index in chosen] for key, column in self.extras.items()}
        return Rows(self.table, numbers, self.texts.take(chosen), cells, extras)

    def record(self, index: int) -> dict[str | int, Any]:
        """The row under the table's own column names, if its cells were kept."""
        return {self.table.name_of(position): cell for position, cell in enumerate(self.extras[_ALL][index])}

    def column(self, position: int) -> list[Any]:
        """Any of the table's, if the cells were kept."""
        return [cells[position] for cells in self.extras[_ALL]]

    def weights(self) -> np.ndarray | None:
        if "weight" not in self.extras:
            return None
        found = numbers(self.extras["weight"], self.place, "weight")
        if found.min() < 0 or not found.any():
            raise InputError(f"{self.place(int(found.argmin()))}: weights must be 0 or more, and not all 0. Mend them.")
        return found

    def group_values(self) -> list[Hashable]:
        """None for a row that is in no group."""
        cells = self.extras.get("group", [None] * len(self))
        return [None if is_empty(cell) else label_key(str(cell)) for cell in cells]

    def soft_targets(self, problem: Problem) -> np.ndarray | None:
        """A class that is no row's likeliest has no output, so its shares go to the others."""
        if "shares" not in self.extras or not isinstance(problem, SingleLabel):
            return None
        soft = np.zeros((len(self), problem.outputs + 1), dtype=np.float32)
        for row, shares in enumerate(self.extras["shares"]):
            for label, share in shares.items():
                soft[row, min(problem.positions.get(label_key(label), problem.outputs), problem.outputs)] += share
        totals = soft[:, :-1].sum(axis=1, keepdims=True)
        return soft[:, :-1] / np.where(totals > 0, totals, np.nan)

    def with_cells(self, cells: Sequence[Any]) -> "Rows":
        return replace(self, cells=cells)

    def _filled(self, kind: type[Problem]) -> tuple[np.ndarray, np.ndarray]:
        """Which rows have a text, and which a label."""
        has_text = np.array([list(map(bool, column)) for column in self.texts.columns], dtype=bool).any(axis=0)
        return np.asarray(has_text), np.array([not kind.is_missing(cell) for cell in self.cells], dtype=bool)

    def unlabelled(self, kind: type[Problem]) -> "Rows":
        has_text, has_label = self._filled(kind)
        return self.take(np.flatnonzero(has_text & ~has_label))

    def usable(self, kind: type[Problem], notes: list[str]) -> "Rows":
        """Leave out the rows without a text or a label, and say which they are."""
        has_text, has_label = self._filled(kind)
        if not (has_text & has_label).any():
            raise InputError(
                f"{self.table.source} has no row with both a text and a label. Check the file and its columns."
            )
        for what, skipped in (("an empty text", ~has_text), ("no label", has_text & ~has_label)):
            if skipped.any():
                places = self.places(np.flatnonzero(skipped))
                notes.append(f"{self.table.source}: skipped {skipped.sum():,} row(s) with {what} ({places}).")
        return self.take(np.flatnonzero(has_text & has_label))


def gather(table: Table, rows: Iterable[Row], positions: Positions) -> Rows:
    numbers, labels = list[int](), list[Any]()
    texts: list[list[str]] = [[] for _ in positions.text]
    extras: dict[str, list[Any]] = {key: [] for key in positions.extras}
    label, html = positions.label, positions.html
    by_name = {table.name_of(position): position for position in label} if isinstance(label, tuple) else {}
    # Columns of one name hold a row's tags.
    are_tags = isinstance(label, tuple) and len(by_name) == 1
    for number, cells in rows:
        try:
            for column, position in zip(texts, positions.text, strict=True):
                column.append(clean_text(cells[position], html))
        except ValueError as error:
            raise InputError(f"{table.place(number)}: {error}.") from None
        for key, position in positions.extras.items():
            extras[key].append(cells[position])
        numbers.append(number)
        if isinstance(label, tuple) and are_tags:
            labels.append([cells[position] for position in label if not is_empty(cells[position])] or "")
        elif isinstance(label, tuple):
            labels.append({name: cells[position] for name, position in by_name.items()})
        else:
            labels.append(None if label is None else cells[label])
    found = Texts.of(texts, positions.attributes, lambda row: table.place(numbers[row]))
    return Rows(table, numbers, found, labels, extras)


def read_rows(table: Table, positions: Positions, keep_cells: bool = False) -> Rows:
    """All rows but the blank ones."""
    filled: Iterable[Row] = (row for row in table.rows if not all(map(is_empty, row[1])))
    rows = gather(table, filled := list(filled) if keep_cells else filled, positions)
    rows.extras.update({_ALL: [cells for _, cells in filled]} if keep_cells else {})
    return rows
