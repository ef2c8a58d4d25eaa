"""Texts or pairs as the inputs of a split."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cls_core.data.attributes import Attribute
from cls_core.data.dataset import Columns
from cls_core.data.formats.table import MAX_CELL_CHARACTERS
from cls_core.runtime.errors import InputError, listing
from cls_core.scoring.spelling import Place

# Tags that hardly occur outside HTML. Other angle brackets, as around a marked word or an address, are text.
_HTML_TAG = re.compile(
    r"<(?:br ?/?>|!doctype html|img [^<>]*src=|/(?:html|body|style|div|p|span|a|li|td|h[1-6]|b|i|em|strong|font)>)",
    re.IGNORECASE,
)
# For those who run an export without clstune.
HTML_REMARK = "It was trained on the text of HTML. Pass texts with tags through html_text.extract_text first."


def is_html(cell: Any) -> bool:
    return isinstance(cell, str) and "<" in cell and _HTML_TAG.search(cell) is not None


def clean_text(cell: Any, html: bool = False) -> str:
    """Raises ValueError with the reason where the cell cannot be a text."""
    if not isinstance(cell, str):
        if isinstance(cell, list | tuple | dict | bytes):
            raise ValueError(f"expected a text, found a {type(cell).__name__}. Give each text as one string")
        # By its spelling, since pandas' NA refuses to be compared.
        return "" if str(cell) in ("None", "nan", "<NA>", "NaT") else str(cell)
    if len(cell) > MAX_CELL_CHARACTERS:
        raise ValueError(f"the text passes the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it")
    if not cell.isascii():
        # Half an emoji, as cut tweets have, is not valid Unicode and would stop the tokenizer.
        cell = cell.encode(errors="replace").decode()
    if html and is_html(cell):
        from html_text import extract_text

        cell = extract_text(cell)
    return cell.strip().replace("\r\n", "\n")


@dataclass(frozen=True)
class Texts:
    """Cleaned texts, by column."""

    # One list of texts, or two for pairs.
    columns: tuple[list[str], ...]
    # Other cells of the rows, by column name, that a prediction is to repeat.
    kept: dict[str, list[Any]] = field(default_factory=dict)
    # A row of numbers for each text, whose first line then says the same in words.
    attributes: np.ndarray | None = None

    @classmethod
    def of(cls, columns: Sequence[list[str]], attributes: Sequence[Attribute] = (), place: Place = str) -> "Texts":
        """Two columns are a pair. More, or any beside `attributes`, are joined into one text."""
        if len(columns) <= 2 and not attributes:
            return cls(tuple(columns))
        taken = {attribute.position for attribute in attributes}
        prose = (column for position, column in enumerate(columns) if position not in taken)
        texts = ["\n".join(filter(None, row)) for row in zip(*prose, strict=True)]
        if not attributes:
            return cls((texts,))
        # The words come first, where no cut reaches them.
        words = zip(*(map(attribute.words, columns[attribute.position]) for attribute in attributes), strict=True)
        openings = (", ".join(filter(None, row)) for row in words)
        texts = [f"{first}\n{text}" if first or text else "" for first, text in zip(openings, texts, strict=True)]
        return cls((texts,), {}, np.hstack([a.vectors(columns[a.position], place) for a in attributes]))

    @property
    def prose(self) -> tuple[list[str], ...]:
        """The columns without the attributes' words."""
        return self.columns if self.attributes is None else ([text.partition("\n")[2] for text in self.columns[0]],)

    def __len__(self) -> int:
        return len(self.columns[0])

    @cached_property
    def fingerprint(self) -> str:
        content = hashlib.sha256()
        for column in self.columns:
            for text in column:
                content.update(text.encode() + b"\0")
        return content.hexdigest()[:16]

    def take(self, indices: Sequence[int] | np.ndarray) -> "Texts":
        rows = np.asarray(indices, dtype=int).tolist()
        kept = {name: [cells[row] for row in rows] for name, cells in self.kept.items()}
        attributes = None if self.attributes is None else self.attributes[rows]
        return Texts(tuple([column[row] for row in rows] for column in self.columns), kept, attributes)

    def joined(self, other: "Texts") -> "Texts":
        """It keeps no cells. Where the other texts have no attributes, they get the mean of these."""
        columns = tuple(ours + theirs for ours, theirs in zip(self.columns, other.columns, strict=True))
        if (ours := self.attributes) is None:
            return Texts(columns)
        theirs = np.tile(ours.mean(axis=0), (len(other), 1)) if other.attributes is None else other.attributes
        return Texts(columns, {}, np.concatenate([ours, theirs]))

    def is_blank(self, index: int) -> bool:
        return not any(column[index] for column in self.columns)

    def describe(self, index: int) -> str:
        return " ‖ ".join(column[index] for column in self.columns)

    def identify(self, index: int) -> dict[str, Any]:
        return {name: cells[index] for name, cells in self.kept.items()}

    def keys(self) -> list[str]:
        """Equal for texts that differ only in case or spacing, which a model can hardly tell apart."""
        return [" ".join("\0".join(row).casefold().split()) for row in zip(*self.columns, strict=True)]


def texts_from_values(values: Any, trained_on: Columns) -> Texts:
    width = len(trained_on.text)
    if isinstance(values, str | dict) or hasattr(values, "columns"):
        raise InputError(
            'predict takes a pandas DataFrame or a list, such as ["one text"] or, for pairs, [("first", "second")].'
        )
    columns: tuple[list[str], ...] = tuple([] for _ in range(width))
    for index, value in enumerate(values):
        cells = value if isinstance(value, list | tuple | np.ndarray) else [value]
        if width > 2 and len(cells) == 1 and not trained_on.attributes:
            cells = [*cells, *[""] * (width - 1)]
        if len(cells) != width:
            wanted = "a pair of texts (on the command line, --text twice)" if trained_on.is_pair else "one text"
            if trained_on.attributes:
                wanted = f"{listing(trained_on.text, 30)}, in that order (on the command line, --text for each)"
            raise InputError(f"Input {index} has {len(cells)} text(s), and this model takes {wanted}.")
        try:
            for column, cell in zip(columns, cells, strict=True):
                column.append(clean_text(cell, trained_on.html))
        except ValueError as error:
            raise InputError(f"Input {index}: {error}.") from None
    return Texts.of(columns, trained_on.attributes, "Input {}".format)
