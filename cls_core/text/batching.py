"""Lays a batch's segments out in rows: one to a row, or packed several to a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from cls_core.task import Batch
from cls_core.text.encoding import Cutter, Template, Tokens

# Half-precision matrix kernels are compiled once for each shape, so their widths come in steps.
_WIDTH_STEP = 16
# With more segments than this the last row's gap hardly counts, and a finer search is not repaid.
_FEW_SEGMENTS = 128
# A row this wide spends about as long in attention as in everything else.
_ATTENTION_PARITY_WIDTH = {"half": 400, "full": 1000}


def _best_fit(lengths: Sequence[int], width: int) -> tuple[int, list[int]]:
    """Longest first, each into the fullest row that has room. Returns the rows and the flat starts."""
    rows_by_room: list[list[int]] = [[] for _ in range(width + 1)]
    starts, rows = [0] * len(lengths), 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        room = next((room for room in range(length, width) if rows_by_room[room]), width)
        if room == width:
            row, rows = rows, rows + 1
        else:
            row = rows_by_room[room].pop()
        starts[index] = row * width + width - room
        rows_by_room[room - length].append(row)
    return rows, starts


def pack(lengths: Sequence[int], half_precision: bool) -> tuple[int, int, list[int]]:
    """Rows, width and flat start positions of the cheapest of a few packings."""
    step, tries = (_WIDTH_STEP, 4) if half_precision or len(lengths) > _FEW_SEGMENTS else (1, 32)
    narrowest = -(-max(lengths) // step) * step
    parity = _ATTENTION_PARITY_WIDTH["half" if half_precision else "full"]
    packings = []
    for width in range(narrowest, narrowest + tries * step, step):
        rows, starts = _best_fit(lengths, width)
        packings.append((rows, width, starts))
    return min(packings, key=lambda packing: packing[0] * packing[1] * (packing[1] + parity))


def _members(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of consecutive positions: their padded index matrix, and its mask."""
    steps = np.arange(counts.max())
    mask = steps < counts[:, None]
    return starts[:, None] + steps * mask, mask


@dataclass(frozen=True)
class TextExamples:
    tokens: tuple[Tokens, ...]
    template: Template
    cutter: Cutter
    pad_id: int
    packed: bool
    half_precision: bool

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.cutter.kept(self.tokens) + self.template.overhead

    def batch(self, indices: np.ndarray) -> Batch:
        by_example = [self.cutter.segments([column[index] for column in self.tokens]) for index in indices]
        segments = [segment for example in by_example for segment in example]
        ids = [self.template.ids(segment) for segment in segments]
        lengths = np.array([len(segment) for segment in ids])
        if self.packed:
            rows, width, starts = pack(lengths.tolist(), self.half_precision)
        else:
            rows, width = len(ids), int(lengths.max())
            starts = list(range(0, rows * width, width))
        token_index, token_mask = _members(np.array(starts), lengths)
        filled = token_index[token_mask]

        def grid(values: np.ndarray, padding: int = 0) -> np.ndarray:
            cells = np.full(rows * width, padding, dtype=np.int64)
            cells[filled] = values
            return cells.reshape(rows, width)

        arrays = {
            "input_ids": grid(np.concatenate(ids), self.pad_id),
            # Which segment each position belongs to, from 1; padding has 0.
            "owners": grid(np.repeat(np.arange(1, len(ids) + 1), lengths)),
            "positions": grid(np.nonzero(token_mask)[1]),
            "token_index": token_index,
            "token_mask": token_mask,
        }
        arrays["vocabulary"] = np.unique(arrays["input_ids"])
        if len(self.tokens) == 2:
            arrays["token_types"] = grid(np.concatenate([self.template.types(segment) for segment in segments]))
        if len(segments) > len(by_example):
            counts = np.array([len(example) for example in by_example])
            arrays["chunk_index"], arrays["chunk_mask"] = _members(counts.cumsum() - counts, counts)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
