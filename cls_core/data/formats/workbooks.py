"""Reads the sheet of an xlsx workbook that holds the rows."""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any
from zipfile import BadZipFile

from cls_core.data.formats.archives import Entry, check_zip_size
from cls_core.data.formats.grid import table_from_grid
from cls_core.data.formats.table import SAMPLE_ROWS, ReadOptions, Row, Table, column_key
from cls_core.runtime.errors import InputError, first_line, listing
from cls_core.runtime.values import is_empty

# How a workbook stores a character that XML cannot hold, such as a carriage return.
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_HEADER_ROWS = 11


def _value(cell: Any) -> Any:
    """None for an error such as #N/A, which is not even an empty set of labels."""
    if cell.data_type == "e":
        return None
    if isinstance(cell.value, str) and "_x" in cell.value:
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), cell.value)
    return "" if cell.value is None else cell.value


def _choose_sheet(sheets: Sequence[Any], source: str, options: ReadOptions) -> Any:
    if named := [sheet for sheet in sheets if column_key(sheet.title) == column_key(options.sheet)]:
        return named[0]
    samples = {
        sheet: [[c for c in row if not is_empty(c)] for row in islice(sheet.values, SAMPLE_ROWS)] for sheet in sheets
    }
    samples = {
        s: filled for s, rows in samples.items() if s.sheet_state == "visible" and (filled := list(filter(None, rows)))
    }

    def has_header(rows: list[list[Any]]) -> bool:
        return any(column_key(cell) in options.known_names for row in rows[:_HEADER_ROWS] for cell in row)

    # Notes have one cell to a line. Other tables, such as a legend, may lack the usual names.
    tables = [sheet for sheet, rows in samples.items() if 2 * sum(len(row) > 1 for row in rows) > len(rows)]
    headed = [sheet for sheet in tables or samples if has_header(samples[sheet])]
    candidates = headed or tables or list(samples)
    if len(candidates) > 1 or (options.sheet is not None and len(samples) > 1):
        problem = "several sheets with data" if options.sheet is None else f"no sheet {options.sheet!r}"
        raise InputError(
            f"{source} has {problem} ({listing([sheet.title for sheet in candidates])}). "
            "Name one in data.sheet, or save each as its own file."
        )
    if not candidates:
        raise InputError(f"{source} is empty. Give a file with at least one row.")
    return candidates[0]


def read_workbook(entry: Entry, options: ReadOptions) -> Table:
    import openpyxl

    remarks = []

    def rows() -> Iterator[Row]:
        try:
            check_zip_size(entry)
            with entry.path.open("rb") as file, closing(openpyxl.load_workbook(file, True, data_only=True)) as book:
                for sheet in book.worksheets:
                    # Some programs record a wrong size, and a sheet leaves out empty cells at a row's end.
                    sheet.reset_dimensions()
                sheet = _choose_sheet(book.worksheets, entry.source, options)
                remarks.extend([f"sheet {sheet.title}"] if len(book.worksheets) > 1 else [])
                width = max(map(len, sheet.values))
                for number, cells in enumerate(sheet.rows, start=1):
                    row = list(map(_value, cells))
                    yield number, row + [""] * (width - len(row)) if any(cell != "" for cell in row) else []
        # The XML parsers' errors are kinds of SyntaxError.
        except (
            BadZipFile,
            LookupError,
            SyntaxError,
            OSError,
            ValueError,
            TypeError,
            EOFError,
            RuntimeError,
            zlib.error,
        ) as error:
            raise InputError(f"{entry.source} is not an xlsx workbook ({first_line(error)}). Save it again.") from None

    table = table_from_grid(entry.source, rows(), options, unit="row")
    table.remarks += remarks
    return table
