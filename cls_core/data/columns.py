"""Finds the text and label columns of a table, or says why it cannot."""

from collections.abc import Sequence
from typing import Any

from cls_core.config.schema import Column
from cls_core.data.dataset import Columns
from cls_core.data.formats.table import Table, column_key, is_empty, is_number
from cls_core.runtime.errors import InputError, listing, suggestion

# A name of an earlier tier wins; two names of one tier are ambiguous.
_LABEL_NAMES = (
    {"label", "labels", "gold_label", "标签"},
    {"category", "categories", "class", "intent", "intents", "target", "sentiment", "topic", "tag", "tags", "y"}
    | {"score", "rating", "is_duplicate", "类别"},
)
_TEXT_NAMES = (
    {"text", "文本"},
    {"sentence", "review", "content", "body", "message", "comment", "utterance", "query", "question", "tweet"}
    | {"document", "description", "title", "subject", "headline", "abstract", "内容"},
)
_PAIR_NAMES = (
    *((f"{stem}{gap}1", f"{stem}{gap}2") for stem in ("sentence", "text", "question") for gap in ("", "_")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text", "text_pair"),
)
_ID_NAMES = {"", "id", "idx", "index", "guid", "uuid", "unnamed:_0"}
_USUAL_NAMES = frozenset().union(*_LABEL_NAMES, *_TEXT_NAMES, *_PAIR_NAMES, _ID_NAMES - {""})


def header_names(*known: Columns) -> frozenset[str]:
    """The names by which a header row is recognised."""
    given = (name for columns in known for name in (*columns.text, columns.label) if isinstance(name, str))
    return _USUAL_NAMES | set(map(column_key, given))


def _keys(table: Table) -> list[str]:
    return [column_key(name) for name in table.names or []]


def _found(table: Table) -> str:
    if table.names is None:
        return f"It has no header and {table.width} column(s), numbered from 0"
    return f"Its columns are: {listing(table.names, 30)}"


def _position(table: Table, column: Column) -> int | None:
    keys = _keys(table)
    if isinstance(column, str) and keys.count(column_key(column)) > 1:
        raise InputError(f"{table.source} has two columns named {column!r}. Rename one.")
    if isinstance(column, str) and column_key(column) in keys:
        return keys.index(column_key(column))
    return int(column) if str(column).isdecimal() and int(column) < table.width else None


def _require(table: Table, column: Column, setting: str) -> int:
    position = _position(table, column)
    if position is None:
        hint = suggestion(str(column), table.names or [])
        raise InputError(f"{table.source} has no column {column!r} ({setting}). {_found(table)}.{hint}")
    return position


def _by_name(table: Table, tiers: Sequence[set[str]], taken: Sequence[int | None]) -> list[int]:
    for tier in tiers:
        if matches := [index for index, key in enumerate(_keys(table)) if key in tier and index not in taken]:
            return matches
    return []


class _Profile:
    """What the first rows say about each column."""

    def __init__(self, table: Table) -> None:
        sample = table.sample()
        self.values: list[list[Any]] = [
            [row[index] for row in sample if not is_empty(row[index])] for index in range(table.width)
        ]
        ids = {index for index, key in enumerate(_keys(table)) if key in _ID_NAMES or key.endswith("_id")}
        self.candidates = [index for index in range(table.width) if self.values[index] and index not in ids]

    def is_words(self, index: int) -> bool:
        values = self.values[index]
        return 2 * sum(isinstance(value, str) and not is_number(value) for value in values) > len(values)

    def repeats(self, index: int) -> bool:
        return 2 * len(set(map(str, self.values[index]))) <= len(self.values[index])

    def is_prose(self, index: int) -> bool:
        """Words with spaces or in a script without them, which an id has not."""
        return self.is_words(index) and any(" " in str(v).strip() or not str(v).isascii() for v in self.values[index])


def _guess_label(table: Table, profile: _Profile, text: Sequence[int]) -> int | None:
    if named := _by_name(table, _LABEL_NAMES, text):
        return named[0] if len(named) == 1 else None
    named_text = [] if text else _by_name(table, _TEXT_NAMES, [])
    rest = [index for index in profile.candidates if index not in (*text, *named_text)]
    plausible = [index for index in rest if profile.repeats(index) or not profile.is_words(index)]
    if len(rest) == 1 or len(plausible) == 1:
        return (plausible or rest)[0]
    if table.names is None and table.width > 1 and sum(map(profile.repeats, rest)) <= 1:
        return rest[-1] if rest and (not plausible or rest[-1] in plausible) else None
    return None


def _guess_text(table: Table, profile: _Profile, label: int | None) -> list[int] | None:
    keys = _keys(table)
    for pair in _PAIR_NAMES:
        if all(name in keys and keys.index(name) != label for name in pair):
            return [keys.index(name) for name in pair]
    if named := _by_name(table, _TEXT_NAMES, [label]):
        return named if len(named) == 1 else None
    if table.width == 1:
        return [0]
    words = [index for index in profile.candidates if index != label and profile.is_words(index)]
    words = [index for index in words if profile.is_prose(index)] or words
    return words if 1 <= len(words) <= (2 if table.names is None else 1) else None


def _name(table: Table, position: int) -> Column:
    return table.names[position] or position if table.names else position


def training_columns(table: Table, chosen: Columns) -> Columns:
    """The training file's columns: those that the config names, and the rest where there is no doubt."""
    if table.width < 2:
        raise InputError(
            f"{table.source} needs a text and a label column, divided by a comma or a tab. {_found(table)}."
        )
    profile = _Profile(table)
    text: list[int] | None = [_require(table, column, "data.text") for column in chosen.text]
    assert text is not None
    label = _guess_label(table, profile, text) if chosen.label is None else _require(table, chosen.label, "data.label")
    text = text or _guess_text(table, profile, label)
    if text is None or label is None:
        missing = [name for name, found in (("text", text), ("label", label)) if found is None]
        raise InputError(
            f"{table.source}: cannot tell which column holds the {' and the '.join(missing)}. {_found(table)}. "
            f"Name it with {' '.join(f'--set data.{name}=COLUMN' for name in missing)}"
            + (" (for pairs, data.text=[FIRST,SECOND])." if text is None else ".")
        )
    if len({*text, label}) <= len(text):
        raise InputError(f"{table.source}: data.text and data.label name the same column. {_found(table)}.")
    return Columns(tuple(_name(table, position) for position in text), _name(table, label))


def locate_columns(table: Table, trained_on: Columns, chosen: Columns) -> tuple[list[int], int | None]:
    """Where another file has the texts and, if it has them, the labels."""
    count = len(trained_on.text)
    known = [_position(table, column) for column in (*trained_on.text, trained_on.label) if column is not None]
    # Positions carry over only to a file that is laid out like the training file.
    by_position = isinstance(trained_on.label, int)
    if by_position and (None in known or (table.names and _by_name(table, _TEXT_NAMES, []))):
        known = [None] * len(known)
    text = [_require(table, column, "the text column") for column in chosen.text]
    text = text or [position for position in known[:count] if position is not None]
    label = known[-1] if chosen.label is None else _require(table, chosen.label, "the label column")
    if len(text) != count and not chosen.text:
        profile = _Profile(table)
        if table.width == count and table.names is None:
            return list(range(count)), None
        guessed_label = label if label is not None or table.names else _guess_label(table, profile, [])
        text = _guess_text(table, profile, guessed_label) or []
    if len(text) != count:
        raise InputError(
            f"{table.source}: expected the text in {listing(trained_on.text)}. {_found(table)}. "
            "Rename the columns (in predict and evaluate, --text-column also works)."
        )
    if label is None:
        named = _by_name(table, _LABEL_NAMES, text)
        label = _guess_label(table, _Profile(table), text) if named or table.names is None else None
    return text, label
