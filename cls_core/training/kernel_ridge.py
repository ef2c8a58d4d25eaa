"""Fits a kernel head in closed form, and predicts each training row as if it had been left out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cls_core.data.dataset import Split
from cls_core.data.splitting import leave_out_blocks, sample_rows
from cls_core.tasks.heads import FeatureLayout, KernelHead, kernel
from cls_core.training.loss import Loss

_RIDGES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# An encoder that was trained on the rows separates them too well for leave-one-out to find the right ridge.
TUNED_RIDGE = 0.1
# Leave-one-out takes an eigendecomposition, whose time grows with the cube of the rows.
LEAVE_OUT_ROWS = 1500
# Up to this many rows, each is an anchor. Beyond it a sample is, and all rows still decide the weights.
_MAX_EXACT_ROWS, _SAMPLED_ANCHORS = 12_000, 6000
_BLOCK = 1024


def anchor_count(rows: int) -> int:
    return rows if rows <= _MAX_EXACT_ROWS else _SAMPLED_ANCHORS


def kernel_head_bytes(rows: int, features: int) -> int:
    """The memory that a fit takes: its matrix, a few blocks of it, and a few copies of the features."""
    anchors = anchor_count(rows)
    return 8 * anchors * (anchors + 3 * _BLOCK) + 4 * features * (rows + 4 * anchors)


@dataclass(frozen=True)
class LeftOut:
    """Predictions for rows that the head had not seen, under the ridge that made them best."""

    ridge: float
    logits: np.ndarray
    familiarity: np.ndarray
    # The rows that were scored, and their targets.
    rows: np.ndarray
    targets: np.ndarray


def _on_device(values: Tensor, loss: Loss) -> Tensor:
    """That of the training, unless it is Apple's GPU, which has no float64."""
    return values.to("cpu" if loss.device.type == "mps" else loss.device)


def _aims(split: Split, rows: np.ndarray, loss: Loss) -> tuple[Tensor, Tensor]:
    """The ideal logits, and the square root of each row's weight as a column."""
    labelled = loss.labelled(split, rows)
    weights, dense = labelled["weights"], labelled["targets"]
    if loss.class_weights is not None:
        # A row weighs as its labels do on average, and 1 if it has none.
        counts = (present := dense.clamp(min=0)).sum(dim=1)
        weights = weights * torch.where(counts > 0, present @ loss.class_weights.cpu() / counts.clamp(min=1), 1)
    aims, weights = (_on_device(values.double(), loss) for values in (loss.problem.ideal_logits(dense), weights))
    return aims, weights.clamp(min=1e-6).sqrt()[:, None]


def leave_out(
    features: Tensor, layout: FeatureLayout, split: Split, scored: int, loss: Loss, ridge: float | None = None
) -> LeftOut:
    """Only the first `scored` rows are predicted; those after them are class names.

    With A the inverse of the ridged kernel matrix, the residuals of a block B of rows under the fit to all other
    rows are inv(A[B, B]) (A y)[B]. One eigendecomposition gives A for every ridge, and a given `ridge` spares it.
    """
    features = _on_device(features, loss)
    directions = KernelHead.around(features, layout).directions(features)
    aims, roots = _aims(split, np.arange(len(split)), loss)
    mean = (aims * roots**2).sum(dim=0) / (roots**2).sum()
    matrix, right = roots * kernel(directions, directions).double() * roots.T, roots * (aims - mean)
    blocks = leave_out_blocks(split.take(np.arange(scored)))
    judged = np.sort(np.concatenate([rows for _, rows in blocks]))
    larger = [block for block, _ in blocks if len(block) > 1]
    # A is `vectors` times some weights times their transpose.
    if ridge is None:
        values, vectors = torch.linalg.eigh(matrix)
        weights_by_ridge = {option: 1 / (values.clamp(min=0) + option) for option in _RIDGES}
    else:
        identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        factor = torch.linalg.cholesky(matrix.add_(identity, alpha=ridge))
        vectors = torch.linalg.solve_triangular(factor, identity, upper=False).T
        weights_by_ridge = {ridge: identity.diagonal()}
    projected, squares = vectors.T @ right, vectors.square()

    def residuals(weights: Tensor) -> Tensor:
        solved = vectors @ (weights[:, None] * projected)
        found = solved / (squares @ weights)[:, None]
        for block in larger:
            found[block] = torch.linalg.solve((vectors[block] * weights) @ vectors[block].T, solved[block])
        return found[judged]

    by_ridge = {option: residuals(weights) for option, weights in weights_by_ridge.items()}
    best = min(by_ridge, key=lambda ridge: float(by_ridge[ridge].square().sum()))
    cosines = (directions @ directions.T).fill_diagonal_(-1)
    for block in larger:
        cosines[block[:, None], block] = -1
    logits = (aims[judged] - by_ridge[best] / roots[judged]).float().cpu().numpy()
    return LeftOut(best, logits, cosines[judged].amax(dim=1).cpu().numpy(), judged, split.targets[judged])


def fit_kernel_head(
    features_of: Callable[[np.ndarray], Tensor],
    layout: FeatureLayout,
    split: Split,
    loss: Loss,
    ridge: float,
    anchors: int | None = None,
    labelled: int | None = None,
) -> KernelHead:
    """`features_of` takes indices into `split`, and is asked for a bounded number at a time.

    Fewer `anchors` than usual are quicker, and a little less exact. Rows after the `labelled` ones are a pool's.
    """
    is_exact = len(split) <= (anchors or _MAX_EXACT_ROWS)
    anchor_rows = np.arange(len(split)) if is_exact else sample_rows(split, loss.problem, anchors or _SAMPLED_ANCHORS)
    features = _on_device(features_of(anchor_rows), loss)
    head = KernelHead.around(features, layout)
    head.anchors = head.directions(features)
    head.is_unlabelled = torch.from_numpy(anchor_rows >= (labelled or len(split))).to(head.anchors)
    aims, roots = _aims(split, anchor_rows, loss)
    mean = (aims * roots**2).sum(dim=0) / (roots**2).sum()
    # The one large matrix is filled by blocks and factorised in place.
    system = aims.new_empty(len(anchor_rows), len(anchor_rows))
    for block, directions in zip(system.split(_BLOCK), head.anchors.split(_BLOCK), strict=True):
        block.copy_(kernel(directions, head.anchors))
    if is_exact:
        system.diagonal().add_(ridge / roots[:, 0] ** 2)
        right = aims - mean
    else:
        # The small addition keeps repeated anchors from making the system singular.
        system.mul_(ridge).diagonal().add_(1e-4)
        right = torch.zeros_like(aims)
        for rows in np.array_split(np.arange(len(split)), -(-len(split) // _BLOCK)):
            aims, roots = _aims(split, rows, loss)
            likeness = roots * kernel(head.directions(_on_device(features_of(rows), loss)), head.anchors).double()
            system.addmm_(likeness.T, likeness)
            right.addmm_(likeness.T, roots * (aims - mean))
    factor = torch.linalg.cholesky(system.T, out=system.T)
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    head.weight = torch.linalg.solve_triangular(factor.T, halfway, upper=True).T.float().contiguous()
    head.bias = mean.float()
    return head
