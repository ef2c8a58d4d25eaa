"""Reads JSON Lines and JSON arrays of objects, one object at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from cls_core.data.formats.table import MAX_CELL_CHARACTERS, SAMPLE_ROWS, ReadOptions, Table, column_key
from cls_core.runtime.decoding import open_text
from cls_core.runtime.errors import InputError

_BLOCK_CHARACTERS = 2**16
# An escaped character takes up to twelve.
_MAX_RECORD_CHARACTERS = 32 * MAX_CELL_CHARACTERS
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


def _values(text: TextIO, source: str) -> Iterator[tuple[int, Any]]:
    """Top-level values with their lines. Brackets and commas between them are passed over, so one
    scan serves both layouts in constant memory."""
    decoder = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
    buffer, position, line, open_brackets, at_end = "", 0, 1, 0, False
    while True:
        gap = _BETWEEN_RECORDS.match(buffer, position)
        assert gap is not None
        line += gap[0].count("\n")
        open_brackets += gap[0].count("[") - gap[0].count("]")
        position = gap.end()
        if at_end and position == len(buffer):
            break
        try:
            value, end = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            rest = buffer[position:]
            if at_end or len(rest) > _MAX_RECORD_CHARACTERS:
                raise InputError(
                    f"{source}, line {line}: not valid JSON ({error.msg}). Mend or remove that record."
                ) from None
            more = text.read(max(_BLOCK_CHARACTERS, len(rest)))
            buffer, position, at_end = rest + more, 0, not more
            continue
        yield line, value
        line += buffer.count("\n", position, end)
        position = end
    if open_brackets:
        raise InputError(f"{source}, line {line}: the JSON array is not closed. Was the file cut short?")


def read_json(path: Path, source: str, options: ReadOptions) -> Table:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        with open_text(path, options.encoding) as text:
            for line, value in _values(text, source):
                if not isinstance(value, dict):
                    raise InputError(
                        f'{source}, line {line}: expected an object such as {{"text": "...", "label": "..."}}, '
                        f"found {json.dumps(value)[:40]}."
                    )
                yield line, value

    rest = records()
    first = list(islice(rest, SAMPLE_ROWS))
    if not first:
        raise InputError(f"{source} is empty. Give a file with at least one row.")
    names = list({column_key(name): name for _, record in first for name in record}.values())
    known = set(names)

    def cells(record: dict[str, Any]) -> list[Any]:
        if record.keys() <= known:
            return [record.get(name) for name in names]
        by_key = {column_key(name): value for name, value in record.items()}
        return [by_key.get(column_key(name)) for name in names]

    return Table(source, names, len(names), ((line, cells(record)) for line, record in chain(first, rest)))
