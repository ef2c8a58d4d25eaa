"""Writes CSV files that are safe to open in a spreadsheet."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cls_core.runtime.errors import InputError
from cls_core.runtime.outputs import check_output_file, output_file
from cls_core.runtime.values import is_number


def safe_cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, str) or is_number(value):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


def check_csv_file(path: Path, option: str, source: str | Path | None = None) -> None:
    """As `check_output_file`, and that its name says what it will hold."""
    check_output_file(path, option, source)
    if path.suffix.lower() != ".csv":
        raise InputError(f"{option} {path}: it is written as CSV. Give a name that ends in .csv.")


def write_csv(path: Path, option: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with output_file(path, option) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(safe_cell, columns))
        writer.writerows([safe_cell(row.get(column)) for column in columns] for row in rows)
