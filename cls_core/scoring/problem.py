"""What the model predicts: the labels as the data spells them, and their numeric form."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cls_core.config.schema import Problem
from cls_core.data.formats.table import is_empty, is_number
from cls_core.runtime.errors import InputError, listing, suggestion

MAX_LABELS = 10_000
MAX_MULTI_LABEL_CELLS = 500_000_000
_SEPARATORS = ("|", ";", ",")
# Fewer distinct fractions than this could as well be class codes, such as 1.1 and 1.2.
_REGRESSION_VALUES = 20
_WHOLE_WITH_ZEROS = re.compile(r"([+-]?\d+)[.,]00?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

Label = str | int | float | bool
# Names the file and row of the cell at an index.
Place = Callable[[int], str]


def label_key(cell: Any) -> str:
    """Two cells are the same label when their keys are equal: `1` and `1.0` are, `1` and `01` are not."""
    text = unicodedata.normalize("NFC", str(cell).strip().replace("\xa0", " "))
    if text in ("True", "TRUE", "False", "FALSE"):
        return text.lower()
    whole = _WHOLE_WITH_ZEROS.fullmatch(text)
    return whole[1] if whole else text


def _written_list(cell: Any) -> list[Any] | None:
    """A list, or one that JSON or pandas wrote into a cell."""
    if isinstance(cell, list):
        return cell
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        try:
            # NumPy prints its arrays without commas.
            value = ast.literal_eval(re.sub(r"'\s+'", "', '", cell.strip()))
        except (ValueError, SyntaxError, MemoryError, RecursionError):
            return None
        return value if isinstance(value, list) else None
    return None


def _members(cell: Any, separator: str | None) -> list[Any]:
    members = _written_list(cell)
    if members is None:
        members = cell.split(separator) if separator and isinstance(cell, str) else [cell]
    return [member for member in members if not is_empty(member)]


def _numbers(cells: Sequence[Any], place: Place) -> np.ndarray:
    values = np.empty(len(cells))
    for index, cell in enumerate(cells):
        value = float(str(cell).replace(",", ".")) if is_number(cell) and not isinstance(cell, bool) else math.nan
        if not math.isfinite(value):
            raise InputError(f"{place(index)}: the target {cell!r} is not a plain number. Write it like 1234.5.")
        values[index] = value
    commas = [index for index, cell in enumerate(cells) if isinstance(cell, str) and "," in cell]
    if commas and all(_THOUSANDS_OR_DECIMALS.fullmatch(cells[index].strip()) for index in commas):
        raise InputError(
            f"{place(commas[0])}: the comma in {cells[commas[0]]!r} could mark thousands or decimals. "
            "Write the targets with a decimal point and no thousands mark."
        )
    rest = values[:-1]
    if (
        len(rest) > 5
        and abs(values[-1]) > 3 * np.abs(rest).max()
        and math.isclose(values[-1], rest.sum(), rel_tol=1e-3)
    ):
        raise InputError(
            f"{place(len(rest))}: the target {cells[-1]!r} is the sum of all others. Remove the total row."
        )
    return values


@dataclass(frozen=True)
class Labels:
    problem: Problem
    names: list[Label] = field(default_factory=list)
    # Every accepted spelling's key, with its position in `names`.
    positions: dict[str, int] = field(default_factory=dict)
    separator: str | None = None
    # Regression trains on standardised targets, so that one learning rate suits any unit.
    mean: float = 0.0
    scale: float = 1.0

    @property
    def outputs(self) -> int:
        return len(self.names) or 1

    def is_missing(self, cell: Any) -> bool:
        return is_missing_label(cell, self.problem)

    def encode(self, cells: Sequence[Any], place: Place) -> np.ndarray:
        """Class numbers, a row of booleans per cell, or the regression targets."""
        if self.problem == "regression":
            return _numbers(cells, place)
        if self.problem == "single_label":
            keys = [label_key(cell) for cell in cells]
            return self._positions_of(keys, range(len(cells)), place)
        if len(cells) * len(self.names) > MAX_MULTI_LABEL_CELLS:
            raise InputError(
                f"{place(0)}: {len(cells):,} rows of {len(self.names):,} labels pass the limit of "
                f"{MAX_MULTI_LABEL_CELLS:,} for their product. Use fewer rows, or drop rare labels."
            )
        members = [_members(cell, self.separator) for cell in cells]
        rows = [index for index, found in enumerate(members) for _ in found]
        keys = [label_key(member) for found in members for member in found]
        targets = np.zeros((len(cells), len(self.names)), dtype=bool)
        targets[rows, self._positions_of(keys, rows, place)] = True
        return targets

    def _positions_of(self, keys: list[str], rows: Sequence[int], place: Place) -> np.ndarray:
        found = np.array([self.positions.get(key, -1) for key in keys], dtype=np.int64)
        unknown: dict[str, int] = {}
        for index in np.flatnonzero(found < 0).tolist():
            unknown.setdefault(keys[index], rows[index])
        if unknown:
            key, row = next(iter(unknown.items()))
            others = f" Nor are: {listing(list(unknown)[1:])}." if len(unknown) > 1 else ""
            raise InputError(
                f"{place(row)}: the label {key!r} is not in the training data.{suggestion(key, self.positions)}"
                f"{others} Mend the spelling, add training rows with it, or remove these rows."
            )
        return found

    def spell(self, target: Any) -> Any:
        """The inverse of `encode`, for one row."""
        if self.problem == "regression":
            return float(target)
        if self.problem == "multi_label":
            return [self.names[index] for index in np.flatnonzero(target)]
        return self.names[int(target)]


def is_missing_label(cell: Any, problem: Problem) -> bool:
    """An empty multi-label cell is a valid empty set."""
    return cell is None if problem == "multi_label" else is_empty(cell)


def infer_problem(cells: Sequence[Any], source: str) -> Problem:
    """The problem that the labels imply, or an error where they could be read in two ways."""
    if any(isinstance(cell, list) for cell in cells):
        return "multi_label"
    keys = {label_key(cell) for cell in set(cells) if not is_empty(cell)}
    if keys and all(_written_list(key) is not None for key in keys):
        return "multi_label"
    numbers = [key for key in keys if is_number(key)]
    fractions = sorted(key for key in numbers if not key.lstrip("+-").isdecimal())
    if fractions and 2 * len(numbers) > len(keys):
        if len(numbers) > _REGRESSION_VALUES:
            return "regression"
        raise InputError(
            f"{source}: labels such as {fractions[0]} could be classes or numbers. "
            "Set data.problem to single_label or regression."
        )
    for separator in _SEPARATORS:
        joined = sorted(key for key in keys if separator in key)
        if example := next((key for key in joined if keys & set(map(str.strip, key.split(separator)))), None):
            raise InputError(
                f"{source}: the label {example!r} could be one class or several labels. "
                "Set data.problem to multi_label or single_label."
            )
    by_case: dict[str, str] = {}
    for key in sorted(keys):
        if (other := by_case.setdefault(key.casefold(), key)) != key:
            raise InputError(
                f"{source}: the labels {other!r} and {key!r} differ only in case. Spell them alike, or set "
                "data.problem to single_label to keep them apart."
            )
    if len(keys) > max(_REGRESSION_VALUES, len(cells) / 2):
        raise InputError(
            f"{source}: {len(keys):,} different labels in {len(cells):,} rows do not look like classes. "
            "Name the right column in data.label, or set data.problem to regression or single_label."
        )
    return "single_label"


def _spellings(members: Sequence[Any]) -> dict[str, Label]:
    """Each label's commonest spelling, in a fixed order: numbers by value, then words."""
    spellings: dict[str, Label] = {}
    for (_, member), _count in Counter((type(member), member) for member in members).most_common():
        plain = member if isinstance(member, int | float) else str(member).strip()
        spellings.setdefault(label_key(member), plain)
    order = sorted(spellings, key=lambda key: (0, int(key), key) if re.fullmatch(r"-?\d{1,18}", key) else (1, 0, key))
    return {key: spellings[key] for key in order}


def _named(spellings: dict[str, Label], class_names: Sequence[str], source: str) -> dict[str, Label]:
    if not all(key.isdecimal() for key in spellings):
        return spellings
    numbers = [int(key) for key in spellings]
    first = 1 if min(numbers) > 0 and max(numbers) == len(class_names) else 0
    if max(numbers) - first >= len(class_names):
        raise InputError(
            f"{source}: the label {max(numbers)} has no name, since class.txt has {len(class_names)} lines. "
            "Add the missing names."
        )
    return {key: class_names[int(key) - first] for key in spellings}


def learn_labels(
    cells: Sequence[Any],
    problem: Problem,
    source: str,
    place: Place,
    separator: str | None = None,
    class_names: Sequence[str] = (),
) -> Labels:
    """The label space of the training cells, none of which is missing."""
    if problem == "regression":
        values = _numbers(cells, place)
        if values.min() == values.max():
            raise InputError(f"{source}: every target is {values[0]:g}. Check data.label.")
        return Labels(problem, mean=float(values.mean()), scale=float(values.std()))
    members = list(cells)
    if problem == "multi_label":
        written = [cell for cell in cells if isinstance(cell, str) and _written_list(cell) is None]
        separator = separator or next((mark for mark in _SEPARATORS if any(mark in c for c in written)), None)
        members = [member for cell in cells for member in _members(cell, separator)]
    if any(isinstance(member, list | dict) for member in members):
        raise InputError(f"{source}: a label holds a list. For lists of labels, set data.problem to multi_label.")
    spellings = _spellings(members)
    if len(spellings) < 2:
        found = f"only the label {next(iter(spellings))!r}" if spellings else "no label"
        raise InputError(f"{source} has {found}; training needs at least two. Check data.label.")
    if len(spellings) > MAX_LABELS:
        raise InputError(
            f"{source} has {len(spellings):,} different labels, and the limit is {MAX_LABELS:,}. "
            "Check data.label, or set data.problem to regression."
        )
    if class_names:
        spellings = _named(spellings, class_names, source)
    positions = {label_key(name): index for index, name in enumerate(spellings.values())}
    positions.update({key: index for index, key in enumerate(spellings)})
    return Labels(problem, list(spellings.values()), positions, separator)
