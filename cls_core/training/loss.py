"""The training loss of each kind of problem."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cls_core.scoring.problem import Labels


class Loss:
    """Summed over examples, so that batches of any sizes add up to the loss of their union."""

    def __init__(self, labels: Labels, targets: np.ndarray, balanced: bool, device: torch.device) -> None:
        self.labels = labels
        self.weights = self._balance(targets).to(device) if balanced else None

    def _balance(self, targets: np.ndarray) -> Tensor:
        if self.labels.problem == "multi_label":
            positives = targets.sum(axis=0)
            weights = np.maximum(len(targets) - positives, 1) / np.maximum(positives, 1)
        else:
            counts = np.bincount(targets, minlength=self.labels.outputs)
            weights = len(targets) / (len(counts) * np.maximum(counts, 1))
        return torch.tensor(weights, dtype=torch.float32)

    def as_tensor(self, targets: np.ndarray) -> Tensor:
        if self.labels.problem == "single_label":
            return torch.from_numpy(targets)
        return torch.tensor((targets - self.labels.mean) / self.labels.scale, dtype=torch.float32)

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.float()
        if self.labels.problem == "regression":
            return functional.mse_loss(logits[:, 0], targets, reduction="sum")
        if self.labels.problem == "multi_label":
            losses = functional.binary_cross_entropy_with_logits(
                logits, targets, pos_weight=self.weights, reduction="sum"
            )
            return losses / logits.shape[1]
        return functional.cross_entropy(logits, targets, weight=self.weights, reduction="sum")
