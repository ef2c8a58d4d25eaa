"""Takes pandas and `datasets` objects wherever a path is taken, by writing them as files for the one reader."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cls_core.data.dataset import SPLIT_NAMES
from cls_core.data.formats.table import origins
from cls_core.runtime.errors import InputError, first_line, listing
from cls_core.runtime.files import digest, read_folder, write_files
from cls_core.runtime.outputs import output_folder


def is_table(data: Any) -> bool:
    return hasattr(data, "to_parquet")


def is_path(data: Any) -> bool:
    return data is None or isinstance(data, str | Path)


def _write_table(table: Any, stem: Path) -> None:
    if not is_table(table):
        raise InputError(
            f"The data cannot be a {type(table).__name__}. Give a path, a DataFrame, a Dataset, or a dict of the "
            "last two by split."
        )
    try:
        if hasattr(table, "features"):
            import pyarrow.parquet as pq

            # Parquet keeps the names of a ClassLabel.
            rows = table.with_format("arrow")[:].replace_schema_metadata(table.features.arrow_schema.metadata)
            pq.write_table(rows, stem.with_suffix(".parquet"))
        else:
            # Unlike Parquet, JSON takes a column of mixed types. A row's line is its position plus one.
            options = {"orient": "records", "lines": True, "date_format": "iso", "double_precision": 15}
            # pandas reads a file's blank as NaN, which must mean here what it meant there.
            table = table.astype(object).where(table.notna(), "") if table.isna().any(axis=None) else table
            table.to_json(stem.with_suffix(".jsonl"), default_handler=str, **options)
    except (ValueError, OverflowError) as error:
        raise InputError(f"The {stem.name} table cannot be read ({first_line(error)}).") from None


def _tables(data: Any) -> dict[str, Any]:
    return {str(name): table for name, table in data.items()} if isinstance(data, Mapping) else {"train": data}


def _note_origins(folder: Path, data: Any) -> None:
    for split, table in _tables(data).items():
        name = (
            f"the {f'{split} ' * isinstance(data, Mapping)}{'Dataset' if hasattr(table, 'features') else 'DataFrame'}"
        )
        origins[(folder / split).resolve()] = name, table.index if hasattr(table, "iloc") else range(len(table))


@contextmanager
def as_path(data: Any) -> Iterator[Any]:
    """A path stays as it is. A table, or a dict of them by split, is a folder until the block ends."""
    if is_path(data):
        yield data
        return
    tables = _tables(data)
    names = [name for spellings in SPLIT_NAMES.values() for name in spellings]
    if other := [name for name in tables if name not in names]:
        raise InputError(f"The data has the split {other[0]!r}. Name each split one of: {listing(names, 20)}.")
    with tempfile.TemporaryDirectory(prefix="clstune-") as folder:
        for name, table in tables.items():
            _write_table(table, Path(folder, name))
        _note_origins(Path(folder), data)
        yield Path(folder)


def kept_under(parent: Path, data: Any) -> Any:
    """As `as_path`, in a folder that lasts and is named after its content."""
    if is_path(data):
        return data
    with as_path(data) as folder:
        files = read_folder(folder)
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    if not (kept := parent / f"data-{digest(hashes)[:8]}").exists():
        # Where another search is quicker, it has written the same.
        with suppress(InputError), output_folder(kept, "data") as draft:
            write_files(draft, files)
    _note_origins(kept, data)
    return kept
