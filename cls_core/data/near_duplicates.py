"""Finds the rows that must stay together: near-duplicate texts, and rows that share a value of `data.group`."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from cls_core.data.texts import Texts

_PUNCTUATION = re.compile(
    r"[!-/:-@\[-`{-~¡«»¿\u2010-\u2027\u3001-\u3003\u3008-\u3011\uff01\uff0c\uff0e\uff1a\uff1b\uff1f]+"
)
# Scripts without spaces, in which a character counts as a word.
_UNSPACED = re.compile("[\u3040-\u30ff\u4e00-\u9fff]")
# Two texts with different greetings have no bare form among the rows to meet at, so the usual ones are named.
_GREETINGS = re.compile(
    r"^(?:(?:hi|hello|hey|dear|good (?:morning|afternoon|evening)|greetings|hola|bonjour|hallo|ciao|olá|[你您] 好)"
    r"(?: (?:there|all|team|support|sir|madam))* )+"
)
_THANKS = re.compile(
    r"(?: (?:please|many thanks|thanks|thank you|(?:kind |best )?regards|cheers|merci|danke|gracias|谢 谢))+$"
)
_MAX_ADDED_WORDS = 3
_MIN_SHARED_WORDS = 4
# Thanks stand at the very end, and looking for them everywhere would take longer than all the rest.
_THANKS_CHARACTERS = 40


def _core(text: str) -> str:
    """The words without case, punctuation, greeting and thanks."""
    spaced = text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)
    words = _GREETINGS.sub(
        "", " ".join(_PUNCTUATION.sub(" ", spaced.casefold().replace("'", "").replace("’", "")).split())
    )
    thanks = _THANKS.search(words, max(0, len(words) - _THANKS_CHARACTERS))
    return (words[: thanks.start()] if thanks else words) or text


def _shortened(core: str) -> Iterator[str]:
    """The text without up to a few of its first words, or of its last."""
    start, end = 0, len(core)
    for _ in range(min(_MAX_ADDED_WORDS, core.count(" ") + 1 - _MIN_SHARED_WORDS)):
        start, end = core.index(" ", start) + 1, core.rindex(" ", 0, end)
        yield core[start:]
        yield core[:end]


def first_equal(keys: Iterable[Hashable]) -> np.ndarray:
    """For each row, the first row with the same key. None equals nothing."""
    first: dict[Hashable, int] = {}
    return np.array([row if key is None else first.setdefault(key, row) for row, key in enumerate(keys)], dtype=int)


def _links(texts: Texts, values: Sequence[Hashable] | None) -> sparse.csr_array:
    """Each row is linked to the first row of its kind, so the links among the first rows need no later ones."""
    cores = list(map("\0".join, zip(*(map(_core, column) for column in texts.prose), strict=True)))
    rows = list(range(len(cores)))
    row_of = dict(zip(reversed(cores), reversed(rows), strict=True))
    starts, ends = rows.copy(), [row_of[core] for core in cores]
    # A few words more make another pair: that is often just what the label is about.
    for core, row in row_of.items() if len(texts.columns) == 1 else ():
        for shorter in _shortened(core):
            if shorter in row_of:
                starts.append(row)
                ends.append(row_of[shorter])
    if values is not None:
        starts += rows
        ends += first_equal(values).tolist()
    return sparse.csr_array((np.ones(len(starts), bool), (starts, ends)), shape=(len(cores),) * 2)


def find_groups(texts: Texts, values: Sequence[Hashable] | None = None, settled: int = 0) -> np.ndarray:
    """A number for each row, equal where texts are near-duplicates or `values` are equal.

    The first `settled` rows get the numbers that they would have alone, and later rows join their groups.
    """
    links = _links(texts, values)
    groups = connected_components(links, directed=False)[1]
    if not 0 < settled < len(texts):
        return groups
    own, renumbered = (
        connected_components(links[:settled, :settled], directed=False)[1],
        settled + np.arange(len(texts)),
    )
    renumbered[groups[:settled]] = own
    return np.concatenate([own, renumbered[groups[settled:]]])
