"""A table whose rows are read one at a time, whatever the file's format."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

MAX_CELL_CHARACTERS = 1_000_000
SAMPLE_ROWS = 1000

# A row's number in its file, from 1, and its cells.
Row = tuple[int, Sequence[Any]]

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")


def column_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_number(cell: Any) -> bool:
    return isinstance(cell, int | float) or (isinstance(cell, str) and bool(_NUMBER.fullmatch(cell.strip())))


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    header: bool | None = None
    # Column names that mark a row as the header.
    known_names: frozenset[str] = frozenset()
    # The file may be nothing but one text per line.
    plain_lines: bool = False
    # Rows are ids and numbers, so `0 1` is an edge and not the column numbers that pandas writes.
    numeric_rows: bool = False


@dataclass
class Table:
    source: str
    # None when the file has no header.
    names: list[str] | None
    width: int
    rows: Iterator[Row]
    # What the rows' numbers count.
    unit: str = "line"
    encoding: str | None = None

    def sample(self) -> list[Sequence[Any]]:
        """The cells of the first rows, which stay to be read."""
        first = list(islice(self.rows, SAMPLE_ROWS))
        self.rows = chain(first, self.rows)
        return [cells for _, cells in first]

    def place(self, number: int) -> str:
        return f"{self.source}, {self.unit} {number}"
