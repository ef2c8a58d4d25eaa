"""Tells whether a model was trained on a row, from short salted hashes that cannot be turned back into texts."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cls_core.data.dataset import Inputs
from cls_core.runtime.errors import reading

TRAINED_ROWS = "trained_rows.npz"
# One new row in a million is taken for a trained one. So trying out billions of texts gives mostly false hits.
_SPARE_BITS = 20


def _hashes(keys: Sequence[str], salt: str, count: int) -> np.ndarray:
    """As long as a set of `count` hashes needs."""
    digests = (hashlib.blake2b(key.encode(), digest_size=8, key=salt.encode()).digest() for key in keys)
    return np.frombuffer(b"".join(digests), "<u8") >> np.uint64(64 - _SPARE_BITS - count.bit_length())


@dataclass(frozen=True)
class TrainedRows:
    """By salt, the hashes of each training that the weights have been through."""

    hashes: dict[str, np.ndarray]

    @classmethod
    def of(cls, inputs: Inputs, earlier: Sequence[Path] = ()) -> "TrainedRows":
        """`earlier` holds the folders that the training started from."""
        hashes = {salt: found for rows in filter(None, map(cls.read, earlier)) for salt, found in rows.hashes.items()}
        # Sorted, so that nothing tells a row's place or its label.
        return cls({**hashes, inputs.fingerprint: np.sort(_hashes(inputs.keys(), inputs.fingerprint, len(inputs)))})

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

    def contains(self, inputs: Inputs) -> np.ndarray:
        keys = inputs.keys()
        return np.any([np.isin(_hashes(keys, salt, len(known)), known) for salt, known in self.hashes.items()], axis=0)
