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
# What mail programs put before the subject of an answer or a forward.
_REPLY = re.compile(r"(?:(?:re|fwd?|aw|wg|sv|rv|res|enc|tr|回复|答复|转发)\s?[:：]\s*)+", re.IGNORECASE)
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


def _replies(texts: Texts) -> Iterator[tuple[int, int]]:
    """Each reply with a row of its subject whose body it repeats, but for a few words at either end.

    The subject is the first of two columns, or else the first line.
    """
    if not any(map(_REPLY.match, (columns := texts.prose)[0])):
        return
    mails = zip(*columns, strict=True) if len(columns) == 2 else (text.partition("\n")[::2] for text in columns[0])
    first: dict[tuple[str, str], int] = {}
    for row, (subject, body) in enumerate(mails):
        marker, words = _REPLY.match(subject), _core(body).split()
        added = range(_MAX_ADDED_WORDS + 1 if marker else 1)
        cuts = (words[start : len(words) - end] for start in added for end in added)
        # An empty subject leaves no line in a joined text.
        bare = _core(subject[marker.end() if marker else 0 :])
        for cut in (cut for cut in cuts if len(cut) >= min(len(words), _MIN_SHARED_WORDS)):
            yield row, first.setdefault((bare, " ".join(cut)) if bare and cut else ("", bare or " ".join(cut)), row)


def bare_forms(texts: Texts, shortened: bool = False) -> Iterator[tuple[int, str]]:
    """Each row with the form that it shares with its near-duplicates and, if asked, that without a few of its words."""
    for row, (first, *others) in enumerate(zip(*texts.prose, strict=True)):
        *before, last = map(_core, (first[marker.end() :] if (marker := _REPLY.match(first)) else first, *others))
        yield from ((row, "\0".join([*before, form])) for form in (last, *(_shortened(last) if shortened else ())))


def first_equal(keys: Iterable[Hashable]) -> np.ndarray:
    """For each row, the first row with the same key. None equals nothing."""
    first: dict[Hashable, int] = {}
    return np.array([row if key is None else first.setdefault(key, row) for row, key in enumerate(keys)], dtype=int)


def _links(texts: Texts, values: Sequence[Hashable] | None, joins_replies: bool) -> sparse.csr_array:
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
    for row, other in _replies(texts) if joins_replies else ():
        starts.append(row)
        ends.append(other)
    if values is not None:
        starts += rows
        ends += first_equal(values).tolist()
    return sparse.csr_array((np.ones(len(starts), bool), (starts, ends)), shape=(len(cores),) * 2)


def find_groups(
    texts: Texts, values: Sequence[Hashable] | None = None, settled: int = 0, joins_replies: bool = True
) -> np.ndarray:
    """A number for each row, equal where texts are near-duplicates or `values` are equal.

    The first `settled` rows get the numbers that they would have alone, and later rows join their groups.
    """
    links = _links(texts, values, joins_replies)
    groups = connected_components(links, directed=False)[1]
    if not 0 < settled < len(texts):
        return groups
    own, renumbered = (
        connected_components(links[:settled, :settled], directed=False)[1],
        settled + np.arange(len(texts)),
    )
    renumbered[groups[:settled]] = own
    return np.concatenate([own, renumbered[groups[settled:]]])
