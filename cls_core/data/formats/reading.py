"""Opens any supported file as a table. Each reader takes an `Entry` and the `ReadOptions`, and returns a `Table`."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from cls_core.data.formats.archives import Entry, unpacked
from cls_core.data.formats.arrow_files import is_saved_dataset, read_parquet, read_saved_dataset
from cls_core.data.formats.delimited import read_delimited
from cls_core.data.formats.exports import read_rasa
from cls_core.data.formats.file_sets import class_folders, label_file_of, read_class_folders, read_parallel, read_shards
from cls_core.data.formats.json_files import read_json
from cls_core.data.formats.table import ReadOptions, Table, origins, with_nested_fields
from cls_core.data.formats.workbooks import read_workbook
from cls_core.runtime.errors import InputError

Reader = Callable[[Entry, ReadOptions], Table]

_READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".yml", ".yaml"), read_rasa),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
SUFFIXES = (".txt", *_READERS)
# Each with what a message calls it.
UNREAD = {
    **{suffix: suffix for suffix in (".xls", ".ods", ".numbers", ".pkl", ".pickle", ".feather", ".pdf", ".spacy")},
    **{suffix: suffix for suffix in (".zst", ".7z", ".rar", ".sav", ".dta", ".rds", ".mdb", ".accdb", ".docx")},
    **dict.fromkeys((".db", ".sqlite", ".sqlite3"), "SQLite and other database"),
    ".xml": "XML",
    ".arff": "ARFF",
}
_UNREAD_STARTS = {b"SQLiteformat3": ".sqlite", b"<?xml": ".xml", b"@relation": ".arff", b"@RELATION": ".arff"}


def _not_read(entry: Entry, suffix: str) -> InputError:
    return InputError(f"{entry.source}: {UNREAD[suffix]} files are not read. Save it as one of: {', '.join(SUFFIXES)}.")


def _read_by_content(entry: Entry, options: ReadOptions) -> Table:
    with entry.path.open("rb") as file:
        start = file.read(512).translate(None, b"\0 \t\r\n\xef\xbb\xbf\xff\xfe")
    if suffix := next((suffix for mark, suffix in _UNREAD_STARTS.items() if start.startswith(mark)), None):
        raise _not_read(entry, suffix)
    if start.startswith((b'{"', b'[{"')):
        return read_json(entry, options)
    if not options.plain_lines and (labels := label_file_of(entry)):
        return read_parallel(entry, labels, options)
    return read_delimited(entry, options)


def read_table(entry: Entry, options: ReadOptions, cleanup: ExitStack) -> Table:
    """What is unpacked for it lasts until `cleanup` closes."""
    entry = unpacked(entry, cleanup)
    suffix = entry.path.suffix.lower()
    if is_saved_dataset(entry.path):
        return read_saved_dataset(entry, options)
    if entry.path.is_dir() and (classes := class_folders(entry)):
        return read_class_folders(entry, classes, options)
    if not entry.path.is_file():
        problem = "holds several files. Name one of them" if entry.path.is_dir() else "does not exist. Check the path"
        raise InputError(f"{entry.source} {problem}.")
    if suffix in UNREAD:
        raise _not_read(entry, suffix)
    return _READERS.get(suffix, _read_by_content)(entry, options)


def read_parts(parts: Sequence[Entry], options: ReadOptions, cleanup: ExitStack) -> Table:
    """One file, or the shards of one table."""
    read = partial(read_table, options=options, cleanup=cleanup)
    if origin := origins.get(parts[0].path.resolve().with_suffix("")):
        name, index = origin
        table = replace(read(replace(parts[0], source=name)), unit="row", index=index)
        return with_nested_fields(table, options)
    return with_nested_fields(read(parts[0]) if len(parts) == 1 else read_shards(parts, read), options)


def standard_input(cleanup: ExitStack) -> Entry:
    """It goes to disk first, since finding its form takes two passes."""
    copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="clstune-"))) / "input"
    with copy.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return Entry(copy, "standard input")
