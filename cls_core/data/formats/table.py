"""A table whose rows are read one at a time, whatever the file's format."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from cls_core.runtime.errors import listing

MAX_CELL_CHARACTERS = 1_000_000
SAMPLE_ROWS = 1000
_MOST_NESTED = 30

# A row's number in its file, from 1, and its cells.
Row = tuple[int, Sequence[Any]]
# For the file that holds a DataFrame or a Dataset, by its path without the suffix: what to call it, and its rows.
origins: LRUCache[Path, tuple[str, Sequence[Any]]] = LRUCache(32)


class Votes(tuple[Any, ...]):
    """A cell with several people's answers. One that chose several labels is a list."""


def column_key(name: object) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold().rstrip("."))


@dataclass(frozen=True)
class ReadOptions:
    """What the caller knows of a file before it is opened."""

    encoding: str | None = None
    header: bool | None = None
    # Column names that mark a row as the header.
    known_names: frozenset[str] = frozenset()
    # The file may be nothing but one text per line.
    plain_lines: bool = False
    # Rows are ids and numbers, so `0 1` is an edge and not the column numbers that pandas writes.
    numeric_rows: bool = False
    # The workbook's sheet to read.
    sheet: str | int | None = None
    # The keys of the labels, once a training file has settled them.
    known_labels: frozenset[str] | None = None


@dataclass
class Table:
    """Column names and a stream of rows, which can be read once."""

    source: str
    # None when the file has no header.
    names: list[str] | None
    width: int
    rows: Iterator[Row]
    # What the rows' numbers count.
    unit: str = "line"
    # How it was read, where that is not plain from its name: the encoding, the layout, rows that were passed over.
    remarks: list[str] = field(default_factory=list)
    # Names the file of a row, where there are several.
    locate: Callable[[int], str] | None = None
    # How many of the last columns are fields inside the others.
    nested: int = 0
    # What the user calls the rows, where that is not their numbers.
    index: Sequence[Any] | None = None

    def sample(self) -> list[Sequence[Any]]:
        """The cells of the first rows, which stay to be read."""
        first = list(islice(self.rows, SAMPLE_ROWS))
        self.rows = chain(first, self.rows)
        return [cells for _, cells in first]

    def place(self, number: int) -> str:
        return self.locate(number) if self.locate else f"{self.source}, {self.places([number])}"

    def places(self, numbers: Sequence[int]) -> str:
        if self.locate:
            return listing([*map(self.locate, numbers)], 3)
        return f"{self.unit} {listing(numbers if self.index is None else [self.index[n - 1] for n in numbers])}"

    def name_of(self, position: int) -> str | int:
        """A column without a name goes by its position."""
        return self.names[position] or position if self.names else position

    def describe(self) -> str:
        return self.source + (f" ({'; '.join(self.remarks)})" if self.remarks else "")


def _leaves(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, key), inner
        yield from _leaves(inner, (*path, key))


def with_nested_fields(table: Table, options: ReadOptions) -> Table:
    """With a column such as `fields.text` for each inner field that holds words, or that was asked for by name."""
    if not table.names:
        return table
    names, found = table.names, dict[str, tuple[Any, ...]]()
    for path, value in (leaf for row in table.sample() for at, cell in enumerate(row) for leaf in _leaves(cell, (at,))):
        name = ".".join(map(str, (names[path[0]], *path[1:])))
        if column_key(name) in options.known_names or (isinstance(value, str) and len(found) < _MOST_NESTED):
            found.setdefault(name, path)
    paths = [path for name, path in found.items() if name not in names]

    def inner(cells: Sequence[Any], path: tuple[Any, ...]) -> Any:
        return reduce(lambda value, key: value.get(key) if isinstance(value, dict) else None, path[1:], cells[path[0]])

    rows = ((number, [*cells, *(inner(cells, path) for path in paths)]) for number, cells in table.rows)
    names = [*names, *(name for name in found if name not in names)]
    return replace(table, names=names, width=len(names), rows=rows, nested=len(paths)) if paths else table
