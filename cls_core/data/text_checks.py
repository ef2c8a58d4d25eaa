"""What the first rows show of the text columns: HTML, names of files, attributes, or the label itself."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from cls_core.config.sections import Column
from cls_core.data.attributes import Attribute, is_attribute
from cls_core.data.columns import Positions, require_column
from cls_core.data.formats.table import Table
from cls_core.data.texts import clean_text, is_html
from cls_core.runtime.errors import InputError
from cls_core.runtime.values import is_empty

_HTML_SHARE, _NEARLY_ALL = 0.05, 0.95
_FILE_NAME = re.compile(
    r"(?!https?:)[^\n]{1,250}\.(txt|text|md|eml|msg|html?|xml|json|pdf|docx?|rtf|jpe?g|png|tiff?|wav|mp3)",
    re.IGNORECASE,
)
_FEWEST_ROWS = 20


def has_html(table: Table, positions: Positions) -> bool:
    rows = table.sample()
    return sum(any(is_html(row[index]) for index in positions.text) for row in rows) >= max(_HTML_SHARE * len(rows), 1)


def find_attributes(table: Table, positions: Positions, asked: Sequence[Column] | None) -> tuple[Attribute, ...]:
    """Among the text columns. Their values come from all rows, since the file may be sorted by one of them."""

    def cells(rows: Iterable[Sequence[Any]], position: int) -> list[str]:
        try:
            return [clean_text(row[position]) for row in rows]
        except ValueError:
            return []  # the row is named when the texts are read

    if asked is None:
        sample = table.sample() if len(positions.text) > 1 else []
        chosen = [position for position in positions.text if is_attribute(cells(sample, position))]
        chosen = chosen if len(chosen) < len(positions.text) else []
    else:
        chosen = [require_column(table, column, "data.attributes") for column in asked]
        if not set(chosen) < set(positions.text):
            raise InputError(
                f"{table.source}: data.attributes must name some of the columns in data.text, and leave one as the "
                "text. List them all in data.text."
            )
    if not chosen:
        return ()
    table.rows = iter(rows := list(table.rows))
    columns = {position: cells((row for _, row in rows), position) for position in chosen}
    return tuple(
        Attribute.learn(str(table.name_of(position)), place, columns[position])
        for place, position in enumerate(positions.text)
        if position in columns and (asked or is_attribute(columns[position]))
    )


def refuse_file_names(table: Table, positions: Positions, is_named: bool) -> None:
    """Names are meant as the texts only where the user has named their column, and the files are not at hand."""
    rows = table.sample()
    columns = [[str(row[index]).strip() for row in rows if not is_empty(row[index])] for index in positions.text]
    if not all(cells and fmean(bool(_FILE_NAME.fullmatch(cell)) for cell in cells) >= _NEARLY_ALL for cells in columns):
        return
    example, folder = columns[0][0], Path(table.source).parent
    places = [folder, *(child for child in folder.glob("*") if child.is_dir())]
    if not is_named or any(os.path.isfile(place / example) for place in places):  # noqa: PTH113
        column = table.name_of(positions.text[0])
        meant = "" if is_named else f" If the names themselves are to be classified, set data.text={column}."
        raise InputError(
            f"{table.source}: the column {column!r} holds names of files, such as {example!r}, and not their texts. "
            f"Put the texts into the table, or sort the files into a folder for each class.{meant}"
        )


def giveaway_notes(table: Table, positions: Positions) -> list[str]:
    """For each text column that spells the label out, or whose few values each go with one label."""
    if not isinstance(label := positions.label, int):
        return []
    notes, rows = [], [row for row in table.sample() if not is_empty(row[label])]
    names = [str(row[label]).strip().casefold() for row in rows]
    for index in positions.text if len(rows) >= _FEWEST_ROWS and len(set(names)) > 1 else []:
        texts, labels_of = [str(row[index]).casefold() for row in rows], defaultdict(set)
        for text, name in zip(texts, names, strict=True):
            labels_of[text].add(name)
        is_spelt = sum(len(name) > 2 and name in text for text, name in zip(texts, names, strict=True))
        is_code = 4 * len(labels_of) <= len(rows) and all(len(found) == 1 for found in labels_of.values())
        if is_spelt >= _NEARLY_ALL * len(rows) or (is_code and len(positions.text) > 1):
            notes.append(
                f"The text column {table.name_of(index)!r} gives the label away. "
                "If new texts will lack that, the scores are too high: leave it out of data.text, or remove it there."
            )
    return notes
