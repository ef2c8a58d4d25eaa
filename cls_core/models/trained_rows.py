"""Tells whether a model was trained on a row, from short salted hashes that cannot be turned back into texts."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cls_core.data.dataset import Inputs
from cls_core.data.near_duplicates import bare_forms
from cls_core.data.texts import Texts
from cls_core.runtime.errors import reading

TRAINED_ROWS = "trained_rows.npz"
# One new row in a million is taken for a trained one. So trying out billions of texts gives mostly false hits.
_SPARE_BITS = 20
# Before the salt of the hashes by which near-duplicates are known.
_BARE = "bare-"


def _hashes(keys: Sequence[str], salt: str, count: int) -> np.ndarray:
    """As long as a set of `count` hashes needs."""
    digests = (hashlib.blake2b(key.encode(), digest_size=8, key=salt.encode()).digest() for key in keys)
    return np.frombuffer(b"".join(digests), "<u8") >> np.uint64(64 - _SPARE_BITS - count.bit_length())


@dataclass(frozen=True)
class TrainedRows:
    """By salt, the hashes of each training that the weights have been through."""

    hashes: dict[str, np.ndarray]

    @classmethod
    def of(cls, inputs: Inputs, earlier: Sequence[Path] = (), labelled: Inputs | None = None) -> "TrainedRows":
        """`earlier` holds the folders that the training started from, and `labelled` the rows of train and dev."""
        hashes = {salt: found for rows in filter(None, map(cls.read, earlier)) for salt, found in rows.hashes.items()}
        keys = {inputs.fingerprint: inputs.keys()}
        if isinstance(labelled, Texts):
            keys[_BARE + labelled.fingerprint] = [form for _, form in bare_forms(labelled)]
        # Sorted, so that nothing tells a row's place or its label.
        return cls({**hashes, **{salt: np.sort(_hashes(own, salt, len(own))) for salt, own in keys.items()}})

    @classmethod
    def read(cls, folder: Path) -> "TrainedRows | None":
        """None for a folder that has no such record."""
        if not (folder / TRAINED_ROWS).is_file():
            return None
        with reading(folder / TRAINED_ROWS), np.load(folder / TRAINED_ROWS) as stored:
            return cls(dict(stored))

    def files(self) -> dict[str, bytes]:
        np.savez(content := io.BytesIO(), **self.hashes)  # type: ignore[arg-type]
        return {TRAINED_ROWS: content.getvalue()}

    def _holds(self, keys: Sequence[str], is_bare: bool) -> np.ndarray:
        sets = ((salt, known) for salt, known in self.hashes.items() if salt.startswith(_BARE) == is_bare)
        return np.any([np.zeros(len(keys), bool), *(np.isin(_hashes(keys, s, len(k)), k) for s, k in sets)], axis=0)

    def contains(self, inputs: Inputs) -> np.ndarray:
        return self._holds(inputs.keys(), is_bare=False)

    def resembles(self, texts: Texts) -> np.ndarray:
        """Whether each text is a labelled row, or a near-duplicate of one."""
        rows, forms = zip(*bare_forms(texts, shortened=True), strict=True)
        return self.contains(texts) | (np.bincount(rows, self._holds(forms, is_bare=True)) > 0)
