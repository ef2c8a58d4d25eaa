"""Opens any supported file as a table. Each reader takes an `Entry` and the `ReadOptions`, and returns a `Table`."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from cls_core.data.formats.archives import Entry, unpacked
from cls_core.data.formats.arrow_files import is_saved_dataset, read_parquet, read_saved_dataset
from cls_core.data.formats.delimited import read_delimited
from cls_core.data.formats.exports import read_rasa
from cls_core.data.formats.file_sets import class_folders, label_file_of, read_class_folders, read_parallel, read_shards
from cls_core.data.formats.json_files import read_json
from cls_core.data.formats.table import ReadOptions, Table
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
_UNREAD_SUFFIXES = (".xls", ".ods", ".numbers", ".pkl", ".pickle", ".feather", ".pdf", ".spacy", ".zst", ".7z", ".rar")


def _read_by_content(entry: Entry, options: ReadOptions) -> Table:
    with entry.path.open("rb") as file:
        start = file.read(512).translate(None, b"\0 \t\r\n\xef\xbb\xbf\xff\xfe")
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
    if suffix in _UNREAD_SUFFIXES:
        raise InputError(f"{entry.source}: {suffix} files are not read. Save it as one of: {', '.join(SUFFIXES)}.")
    return _READERS.get(suffix, _read_by_content)(entry, options)


def read_parts(parts: Sequence[Entry], options: ReadOptions, cleanup: ExitStack) -> Table:
    """One file, or the shards of one table."""
    if len(parts) == 1:
        return read_table(parts[0], options, cleanup)
    return read_shards(parts, lambda shard: read_table(shard, options, cleanup))


def standard_input(cleanup: ExitStack) -> Entry:
    """It goes to disk first, since finding its form takes two passes."""
    copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="clstune-"))) / "input"
    with copy.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return Entry(copy, "standard input")
