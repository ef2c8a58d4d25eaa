"""Counts the rows that a model could not tell apart: by what its tokenizer does not know, or by what is cut."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from cls_core.config.schema import TextConfig
from cls_core.data.dataset import Dataset, Split
from cls_core.encoders.catalogue import general_encoders, multilingual_encoders
from cls_core.runtime.errors import InputError
from cls_core.tasks.text.backbone import Backbone
from cls_core.tasks.text.encoding import Cutter, Tokens

_MOST_ROWS = 10_000
# More is refused: of the tokens that are unknown, and of the rows that are lost to the tokenizer, or by cutting.
_UNKNOWN_TOKENS, _UNREAD_ROWS, _CUT_ROWS = 0.2, 0.05, 0.5


def _confused(keys: Sequence[Hashable], rows: Split) -> set[int]:
    """The rows that share their key with one of another text and another target."""
    same, found = defaultdict(list), set()
    for row, key in enumerate(keys):
        same[key].append(row)
    for group in (np.array(group) for group in same.values() if len(group) > 1):
        if len(set(rows.inputs.take(group).keys())) > 1 and (rows.targets[group] != rows.targets[group[0]]).any():
            found.update(group.tolist())
    return found


def check_readability(
    config: TextConfig, backbone: Backbone, cutter: Cutter, dataset: Dataset, tokens: Sequence[Tokens]
) -> dict[str, str]:
    """Refuses the config, or returns what is lost to each cause. `tokens` begin with those of train."""
    rows, unknown = dataset.train, backbone.tokenizer.unk_token_id
    parts = [[column[row] for column in tokens] for row in range(min(len(rows), _MOST_ROWS))]
    lengths = np.sum([column.lengths[: len(parts)] for column in tokens], axis=0)
    unknowns = np.array([sum(part.tolist().count(unknown) for part in row) for row in parts])
    keys: list[Hashable] = [tuple(part.tobytes() for part in row) for row in parts]
    unread = _confused(keys, rows) | set(np.flatnonzero(2 * unknowns >= lengths).tolist())
    for row in np.flatnonzero(lengths > cutter.room).tolist():
        keys[row] = tuple(part.tobytes() for segment in cutter.segments(parts[row]) for part in segment)
    cut, refuses = _confused(keys, rows) - unread, config.data.unreadable == "refuse"

    def describe(found: set[int], fate: str) -> str:
        example = rows.inputs.describe(min(found))[:60]
        return f"{len(found) / len(parts):.1%} of the rows become {fate}, such as {example!r}"

    def refusal(loss: str, names: list[str], remedy: str = "") -> InputError:
        others = [f"--set model.name={name}" for name in dict.fromkeys(names) if name != backbone.name]
        return InputError(
            f"model.name: the tokenizer of {backbone.name} knows too little of this data: {loss}. "
            f"Use a model that can read it, such as {' or '.join(others[:2])}{remedy}"
        )

    equal = "equal to a row with another label"
    if (share := unknowns.sum() / max(lengths.sum(), 1)) > _UNKNOWN_TOKENS:
        raise refusal(f"{share:.0%} of the tokens are unknown", general_encoders(rows.inputs))
    if refuses and len(unread) > _UNREAD_ROWS * len(parts):
        raise refusal(describe(unread, f"empty or {equal}"), multilingual_encoders(), ", or set data.unreadable=keep")
    if refuses and len(cut) > _CUT_ROWS * len(parts):
        raise InputError(
            f"data.max_len: once they are cut to {config.data.max_len} tokens, {describe(cut, equal)}. "
            "Raise data.max_len, or set data.truncation to tail or chunks."
        )
    fates = ((unread, f"To {backbone.name}", f"empty or {equal}"), (cut, f"At max_len {config.data.max_len}", equal))
    return {cause: describe(found, fate) for found, cause, fate in fates if len(found) >= 0.005 * len(parts)}
