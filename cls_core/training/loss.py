"""The training loss: the problem's own, plus any further terms."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cls_core.config.sections import Train
from cls_core.data.dataset import Split
from cls_core.runtime.errors import InputError
from cls_core.scoring.problem import Problem
from cls_core.tasks.interface import Batch

# One loss for each row, from the centred features, the logits and the batch. The batch's `targets` are dense.
LossTerm = Callable[[Tensor, Tensor, Batch], Tensor]

_CONTRASTIVE_TEMPERATURE = 0.2


def contrastive_term(problem: Problem, weight: float) -> LossTerm:
    """Supervised contrastive loss (Khosla et al. 2020), with each pair counting by how alike its targets are."""

    def term(features: Tensor, _logits: Tensor, batch: Batch) -> Tensor:
        directions = functional.normalize(features, dim=1)
        itself = torch.eye(len(features), dtype=torch.bool, device=features.device)
        # Not minus infinity, which a batch of one row would turn into NaN.
        logs = (directions @ directions.T / _CONTRASTIVE_TEMPERATURE).masked_fill(itself, -1e4).log_softmax(dim=1)
        alike = problem.affinity(batch["targets"]).masked_fill(itself, 0)
        return -weight * (logs * alike).sum(dim=1) / alike.sum(dim=1).clamp(min=1)

    return term


class Loss:
    """Summed over examples, so that batches of any sizes add up to the loss of their union."""

    def __init__(
        self, problem: Problem, train: Split, settings: Train, device: torch.device, terms: Sequence[LossTerm] = ()
    ) -> None:
        self.problem, self.device = problem, device
        self.terms = [*terms, *([contrastive_term(problem, settings.contrastive)] if settings.contrastive else [])]
        balance = problem.class_weights(train.targets, settings.class_weights)
        self.class_weights = None if balance is None else torch.tensor(balance, dtype=torch.float32, device=device)
        # Only the ratios of row weights count, so their unit cannot change the learning rate or a penalty.
        self.mean_weight = 1.0 if train.weights is None else float(train.weights.mean())
        if not self.mean_weight:
            raise InputError("data.weight: the rows of this run all have the weight 0. Give more rows a weight.")

    def labelled(self, split: Split, rows: np.ndarray) -> dict[str, Tensor]:
        """What a batch of these rows needs beside its inputs."""
        weights = np.ones(len(rows)) if split.weights is None else split.weights[rows] / self.mean_weight
        targets = self.problem.dense(split.targets[rows])
        if split.soft is not None:
            targets = np.where(np.isnan(split.soft[rows]), targets, split.soft[rows]).astype(np.float32)
        return {"targets": torch.from_numpy(targets), "weights": torch.from_numpy(weights).float()}

    def of_head(self, logits: Tensor, batch: Batch) -> Tensor:
        """Without the further terms."""
        return self.problem.losses(logits.float(), batch["targets"], self.class_weights) @ batch["weights"]

    def __call__(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        further = (term(features, logits, batch) @ batch["weights"] for term in self.terms)
        return sum(further, self.of_head(logits, batch))
