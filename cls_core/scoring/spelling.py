"""How a table's cell spells a label, a set of labels or a number."""

import ast
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from cls_core.runtime.errors import InputError
from cls_core.runtime.values import as_number, is_empty, is_number

Label = str | int | float | bool
# Names the file and row of the cell at an index.
Place = Callable[[int], str]

_WHOLE_WITH_ZEROS = re.compile(r"([+-]?\d+)[.,]00?")
THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Zero-width characters, direction marks and the soft hyphen. Joiners count only at the ends: scripts need them.
_INVISIBLE = re.compile(
    "[\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff\xad]|^[\u200c\u200d]+|[\u200c\u200d]+$"
)
_MAX_LIST_CHARACTERS = 100_000


class Flags(list[Any]):
    """The labels that a cell says yes to, where it says no to the others, apart from the `unknown` ones."""

    def __init__(self, labels: Iterable[Any], unknown: Iterable[Any] = ()) -> None:
        super().__init__(labels)
        self.unknown = tuple(unknown)


def visible(cell: Any) -> str:
    """The cell as a reader sees it."""
    return _INVISIBLE.sub("", str(cell).strip()).strip()


def is_blank(cell: Any) -> bool:
    """Empty, or with nothing but invisible characters."""
    return is_empty(cell) or (isinstance(cell, str) and not cell.isascii() and not visible(cell))


@lru_cache(maxsize=2**16, typed=True)
def label_key(cell: Any) -> str:
    """Two cells are the same label when their keys are equal: `1` and `1.0` are, `1` and `01` are not."""
    text = unicodedata.normalize("NFC", visible(cell).replace("\xa0", " "))
    if text in ("True", "TRUE", "False", "FALSE"):
        return text.lower()
    whole = _WHOLE_WITH_ZEROS.fullmatch(text)
    return whole[1] if whole else text


def written_value(cell: Any) -> Any:
    """The list or the object that JSON, pandas, NumPy or Label Studio wrote into a cell, or else the cell."""
    text = cell.strip() if isinstance(cell, str) else ""
    if len(text) <= _MAX_LIST_CHARACTERS and text[:1] + text[-1:] in ("[]", "{}"):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, MemoryError, RecursionError):
            if text.startswith("["):
                # NumPy prints its arrays without commas.
                spaced = r"(?<=')\s+(?=')" if "'" in text or '"' in text else r"(?<=[\w.])\s+(?=[\w-])"
                return ast.literal_eval(re.sub(spaced, ", ", text))
            value = json.loads(text) if text[1:].lstrip().startswith('"') else ast.literal_eval(text)
            return value.get("choices", value) if isinstance(value, dict) else cell
    return cell


def written_list(cell: Any) -> list[Any] | None:
    return value if isinstance(value := written_value(cell), list) else None


def members(cell: Any, separator: str | None) -> list[Any]:
    """The labels of a multi-label cell."""
    found = written_list(cell)
    if found is None:
        found = cell.split(separator) if separator and isinstance(cell, str) else [cell]
    return [member for member in found if not is_blank(member)]


def spellings(cells: Sequence[Any]) -> dict[str, Label]:
    """Each label's commonest spelling by its key, in a fixed order: numbers by value, then words."""
    found: dict[str, Label] = {}
    for (_, cell), _count in Counter((type(cell), cell) for cell in cells).most_common():
        found.setdefault(label_key(cell), cell if isinstance(cell, int | float) else visible(cell))
    order = sorted(found, key=lambda key: (0, int(key), key) if re.fullmatch(r"-?\d{1,18}", key) else (1, 0, key))
    return {key: found[key] for key in order}


def numbers(cells: Sequence[Any], place: Place, what: str = "target") -> np.ndarray:
    values = np.empty(len(cells))
    for index, cell in enumerate(cells):
        value = as_number(str(cell)) if is_number(cell) and not isinstance(cell, bool) else math.nan
        if not math.isfinite(value):
            raise InputError(f"{place(index)}: the {what} {cell!r} is not a plain number. Write it like 1234.5.")
        values[index] = value
    commas = [index for index, cell in enumerate(cells) if isinstance(cell, str) and "," in cell]
    if commas and all(THOUSANDS_OR_DECIMALS.fullmatch(cells[index].strip()) for index in commas):
        raise InputError(
            f"{place(commas[0])}: the comma in {cells[commas[0]]!r} could mark thousands or decimals. "
            f"Write each {what} with a decimal point and no thousands mark."
        )
    return values
