"""Computes once what frozen layers put out, and shares it between the runs of a study."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from cls_core.runtime.device import Runtime
from cls_core.runtime.files import replacing
from cls_core.tasks.interface import Batch, Examples, Setup
from cls_core.training.inference import run_batches

# What would be larger is not kept, but computed whenever it is needed.
MAX_ENTRY_BYTES = 2 * 2**30
MAX_CACHE_BYTES = 4 * 2**30

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Cache:
    """Tensors on disk, which the processes of one machine share. It changes no result, so it may be lost."""

    folder: Path | None = None

    def get(self, key: str | None, compute: Callable[[], Tensors]) -> Tensors:
        if self.folder is None or key is None:
            return compute()
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{key}.safetensors"
        # A second worker waits for the first instead of doing the same work.
        with FileLock(path.with_suffix(".lock")):
            with suppress(OSError, SafetensorError):
                found = load_file(path)
                path.touch()
                return found
            found = compute()
            with suppress(OSError, SafetensorError):
                self._make_room(sum(tensor.nbytes for tensor in found.values()))
                with replacing(path, durable=False) as draft:
                    save_file(found, draft)
            return found

    def _make_room(self, needed: int) -> None:
        assert self.folder is not None
        for path in sorted(self.folder.glob("*.safetensors"), key=lambda path: -path.stat().st_mtime):
            needed += path.stat().st_size
            if needed > MAX_CACHE_BYTES:
                path.unlink()


@dataclass(frozen=True)
class WatchedExamples:
    """Examples that call `on_batch` before every batch, so that whoever drives a long pass can end it by raising."""

    examples: Examples
    on_batch: Callable[[], None]

    @property
    def sizes(self) -> np.ndarray:
        return self.examples.sizes

    def batch(self, indices: np.ndarray) -> Batch:
        self.on_batch()
        return self.examples.batch(indices)


@dataclass(frozen=True)
class _WithStates:
    """Examples whose batches carry their frozen states."""

    examples: Examples
    states: Tensor
    offsets: list[int]

    @property
    def sizes(self) -> np.ndarray:
        return self.examples.sizes

    def batch(self, indices: np.ndarray) -> Batch:
        states = [self.states[self.offsets[index] : self.offsets[index + 1]] for index in indices]
        return {**self.examples.batch(indices), "frozen_states": torch.cat(states)}


def with_frozen_states(setup: Setup, runtime: Runtime, cache: Cache) -> Examples:
    """All rows are always computed, in the same batches, so a run gives the same weights with or without a cache."""
    network, examples = setup.network, setup.examples
    if not 0 < examples.sizes.sum() * network.frozen_bytes_per_token <= MAX_ENTRY_BYTES:
        return examples

    def on_cpu(batch: Batch) -> list[Tensor]:
        return [states.cpu() for states in network.frozen_states(batch)]

    def compute() -> Tensors:
        batches = run_batches(network, examples, runtime, np.arange(len(examples.sizes)), on_cpu)
        by_row = {row: found for rows, states in batches for row, found in zip(rows.tolist(), states, strict=True)}
        ordered = [by_row[row] for row in range(len(by_row))]
        return {"states": torch.cat(ordered), "offsets": torch.tensor([0, *map(len, ordered)]).cumsum(0)}

    kept = cache.get(setup.states_key, compute)
    return _WithStates(examples, kept["states"], kept["offsets"].tolist())
