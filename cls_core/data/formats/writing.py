"""Writes CSV files that are safe to open in a spreadsheet."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cls_core.runtime.errors import InputError
from cls_core.runtime.files import replacing
from cls_core.runtime.values import is_number


def check_output_file(path: Path, option: str, source: str | Path | None = None) -> None:
    """Output replaces its target when it is whole, which must not happen to a folder, a device or the input."""
    if path.exists() and not path.is_file():
        raise InputError(f"{option} {path} is not a regular file. Give a file name.")
    if source and path.exists() and Path(source).exists() and path.resolve().is_relative_to(Path(source).resolve()):
        raise InputError(
            f"{option} {path} is the input file, or one of them, which would be lost. Choose another name."
        )


def safe_cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str) or is_number(value):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(safe_cell, columns))
        writer.writerows([safe_cell(row.get(column)) for column in columns] for row in rows)
