"""Reads Parquet files and Hugging Face data sets, with class numbers replaced by their names."""

import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cls_core.data.formats.archives import Entry
from cls_core.data.formats.table import ReadOptions, Row, Table
from cls_core.runtime.errors import InputError, first_line

_BATCH_ROWS = 4096


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    found = {}
    for column, feature in info.get("info", {}).get("features", {}).items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
            found[column] = inner["names"]
    return found


def _plain(value: Any, names: list[str] | None) -> Any:
    if isinstance(value, list):
        return [_plain(item, names) for item in value]
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None  # -1 hides a test label
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return None if value != value else value


def _table(source: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Table:
    class_names = _class_names(schema)

    def rows() -> Iterator[Row]:
        number = 1
        try:
            for batch in batches:
                columns = [
                    [_plain(value, class_names.get(name)) for value in column.to_pylist()]
                    for name, column in zip(schema.names, batch.columns, strict=True)
                ]
                yield from enumerate(zip(*columns, strict=True), start=number)
                number += batch.num_rows
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{source} is damaged near row {number} ({first_line(error)}). Export it again.") from None

    return Table(source, list(schema.names), len(schema.names), rows(), unit="row")


def read_parquet(entry: Entry, _options: ReadOptions) -> Table:
    source = entry.source
    try:
        file = pq.ParquetFile(entry.path)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{source} is not a Parquet file ({first_line(error)}). Export it again.") from None
    return _table(source, file.schema_arrow, file.iter_batches(_BATCH_ROWS))


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file()


def read_saved_dataset(entry: Entry, _options: ReadOptions) -> Table:
    """One split written by `datasets`' `save_to_disk`: Arrow streams, listed in state.json."""
    folder, source = entry.path, entry.source
    try:
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        streams = [pa.ipc.open_stream(pa.memory_map(str(folder / Path(s["filename"]).name))) for s in shards]
        schema = streams[0].schema
    except (pa.ArrowException, OSError, ValueError, LookupError) as error:
        raise InputError(f"{source} is not a whole data set ({first_line(error)}). Save it again.") from None
    return _table(source, schema, (batch for stream in streams for batch in stream))


def read_hub_dataset(name: str) -> dict[str, Table]:
    """The splits of `OWNER/NAME` or `OWNER/NAME:CONFIG`."""
    try:
        import datasets
    except ImportError:
        raise InputError(f'hf://{name} needs the `hub` extra. In the clone, run: pip install ".[hub]"') from None
    repository, _, subset = name.partition(":")
    try:
        splits = datasets.load_dataset(repository, subset or None)
    except Exception as error:  # the library has no common base for its errors
        raise InputError(f"hf://{name} could not be loaded ({first_line(error)}). Check the name.") from None
    return {
        str(split): _table(f"hf://{name} ({split})", rows.features.arrow_schema, rows.data.to_batches(_BATCH_ROWS))
        for split, rows in splits.items()
    }
