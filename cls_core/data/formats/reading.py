"""Opens any supported file as a table."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from cls_core.data.formats import arrow_files
from cls_core.data.formats.delimited import read_delimited
from cls_core.data.formats.grid import table_from_grid
from cls_core.data.formats.json_files import read_json
from cls_core.data.formats.table import ReadOptions, Row, Table
from cls_core.runtime.decoding import open_text
from cls_core.runtime.errors import InputError, first_line

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", *_JSON_SUFFIXES, ".parquet", ".xlsx")
_BINARY_SUFFIXES = (".xls", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".pkl", ".pickle", ".feather", ".pdf")


def _sheet_rows(path: Path, source: str) -> Iterator[Row]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        try:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = [sheet for sheet in sheets if any(any(row) for row in sheet.values)]
            if len(sheets) > 1:
                names = ", ".join(sheet.title for sheet in sheets)
                raise InputError(f"{source} has several sheets with data ({names}). Save each as its own file.")
            for sheet in sheets:
                # Some programs record a wrong size, and a sheet leaves out empty cells at a row's end.
                sheet.reset_dimensions()
                width = max(map(len, sheet.values))
                for number, cells in enumerate(sheet.values, start=1):
                    row = ["" if cell is None else cell for cell in cells]
                    yield number, row + [""] * (width - len(row)) if any(cell != "" for cell in row) else []
        finally:
            book.close()
    except (BadZipFile, KeyError, ParseError, OSError) as error:
        raise InputError(f"{source} is not an xlsx workbook ({first_line(error)}). Save it again.") from None


def _starts_like_json(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding) as text:
        return "".join(text.read(256).split()).startswith(('{"', '[{"'))


def read_table(path: Path, options: ReadOptions, source: str | None = None) -> Table:
    source = source or str(path)
    suffix = path.suffix.lower()
    if arrow_files.is_saved_dataset(path):
        return arrow_files.read_saved_dataset(path, source)
    if not path.is_file():
        problem = "is a folder. Name one file in it" if path.is_dir() else "does not exist. Check the path"
        raise InputError(f"{source} {problem}.")
    if suffix in _BINARY_SUFFIXES:
        raise InputError(f"{source}: {suffix} files are not read. Save it as one of: {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return arrow_files.read_parquet(path, source)
    if suffix == ".xlsx":
        return table_from_grid(source, _sheet_rows(path, source), options, unit="row")
    if suffix in _JSON_SUFFIXES or (suffix not in (".csv", ".tsv") and _starts_like_json(path, options.encoding)):
        return read_json(path, source, options)
    return read_delimited(path, source, options)


@contextmanager
def open_table(name: str | Path, options: ReadOptions) -> Iterator[Table]:
    """A file, or standard input for `-`. That goes to disk first, as finding its form takes two passes."""
    if str(name) != "-":
        yield read_table(Path(name), options)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "input"
        with copy.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield read_table(copy, options, "standard input")
