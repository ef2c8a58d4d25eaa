"""Files with a label and a text on each line, but no columns: fastText's, `label text` and `text@label`."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cls_core.data.formats.table import ReadOptions
from cls_core.scoring.spelling import label_key

# A line's text and label, or None if the line is not in this layout.
Splitter = Callable[[str], tuple[str, Any] | None]

_FASTTEXT_LABEL = re.compile(r"(?:^|(?<=\s))__label__([^\s,]+),?(?=\s|$)")
# Longer marks first, and last the space, which every line has.
_MARKS = (
    "+++$+++",
    "|||",
    ":::",
    "<SEP>",
    "##",
    "::",
    "||",
    "=>",
    "->",
    "@",
    "|",
    ";",
    "#",
    "~",
    "=",
    " - ",
    ": ",
    ",",
    " ",
)
_MAX_LABEL_CHARACTERS, _MAX_LABEL_WORDS = 60, 4
# Texts without labels begin with a few frequent words too, and these are the usual ones.
_OPENERS = frozenset("the a an i my we you it this that what how who why when where is are can do please".split())  # noqa: SIM905


def _fasttext(line: str) -> tuple[str, Any]:
    labels = dict.fromkeys(_FASTTEXT_LABEL.findall(line), 1)
    return _FASTTEXT_LABEL.sub("", line).strip().removeprefix(", "), labels or None


def _at_mark(mark: str, label_first: bool) -> Splitter:
    def split(line: str) -> tuple[str, Any] | None:
        line = line.replace("\xa0", " ")
        before, found, after = line.partition(mark) if label_first else line.rpartition(mark)
        label, text = (before, after) if label_first else (after, before)
        fits = found and len(label) <= _MAX_LABEL_CHARACTERS and len(label.split()) <= _MAX_LABEL_WORDS
        return (text.strip(), label.strip()) if fits else None

    return split


def _are_labels(labels: Sequence[str], texts: Sequence[str], mark: str, options: ReadOptions) -> bool:
    if options.known_labels is not None:
        return sum(label_key(label) in options.known_labels for label in labels) >= 0.8 * len(labels)
    counts = Counter(labels)
    singles = sum(count == 1 for count in counts.values())
    are_words = mark == " " and any(label.casefold() in _OPENERS or label.endswith(tuple(".?!")) for label in counts)
    return 2 <= len(counts) < len(set(texts)) / 2 and singles <= max(1, len(labels) // 20) and not are_words


def _splitters() -> Iterator[tuple[str, str, Splitter]]:
    for mark in _MARKS:
        yield mark, f"label{mark}text", _at_mark(mark, label_first=True)
        yield mark, f"text{mark}label", _at_mark(mark, label_first=False)


def find_fasttext(lines: Sequence[str]) -> tuple[str, Splitter] | None:
    """`lines` are the first that are not blank."""
    return (
        ("fastText", _fasttext) if 2 * sum(bool(_FASTTEXT_LABEL.search(line)) for line in lines) > len(lines) else None
    )


def find_marked_label(lines: Sequence[str], options: ReadOptions) -> tuple[str, Splitter] | None:
    for mark, name, split in _splitters():
        found = [pair for pair in map(split, lines) if pair]
        # A few lines may be broken, and are then named.
        if found and len(found) >= 0.95 * len(lines):
            texts, labels = zip(*found, strict=True)
            if _are_labels(labels, texts, mark, options):
                return f"lines of {name}", split
    return None
