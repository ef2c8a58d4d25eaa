"""Runs a network over many examples. Dev scoring, `evaluate` and `predict` all batch this way, so they agree."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from cls_core.runtime.device import Runtime
from cls_core.tasks.interface import Batch, Examples, Network, to_device

# Rows sorted by length together, and so the rows that `predict` holds in memory.
BLOCK_ROWS = 4096
# On a CPU, batches that fit its cache are fastest.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384, "mps": 8192}


def _like_sized(sizes: np.ndarray, budget: int) -> Iterator[np.ndarray]:
    for block_start in range(0, len(sizes), BLOCK_ROWS):
        order = block_start + np.argsort(-sizes[block_start : block_start + BLOCK_ROWS], kind="stable")
        while len(order):
            count = max(1, budget // int(sizes[order[0]]))
            yield order[:count]
            order = order[count:]


def infer(
    network: Network,
    examples: Examples,
    runtime: Runtime,
    rows: np.ndarray | None = None,
    output: Callable[[Batch], torch.Tensor] | None = None,
) -> np.ndarray:
    """The logits (or another `output`) of the given rows, in their order."""
    rows = np.arange(len(examples.sizes)) if rows is None else rows
    groups = list(_like_sized(examples.sizes[rows], _BATCH_TOKENS[runtime.device.type]))
    network.eval()
    with torch.no_grad(), runtime.autocast():
        parts = [(output or network)(to_device(examples.batch(rows[group]), runtime.device)) for group in groups]
    return torch.cat(parts).float().cpu().numpy()[np.argsort(np.concatenate(groups))]
