"""Learns from inputs without labels: a network in its steps, or a kernel head in its fit, learns its own answers."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cls_core.data.dataset import Split
from cls_core.runtime.device import Runtime
from cls_core.scoring.problem import UNCALIBRATED, Calibration, Problem
from cls_core.tasks.heads import FeatureLayout, KernelHead
from cls_core.tasks.interface import Network, Unlabelled, to_device
from cls_core.training.inference import read_inputs
from cls_core.training.kernel_ridge import fit_kernel_head
from cls_core.training.loss import Loss

_SHARPENED = Calibration(0.5, UNCALIBRATED.threshold)
_ROWS_PER_STEP = 256
# The weight rises over this share of the steps, since early predictions are noise.
_RISE = 0.3
_SHIFTING_ROUNDS = 3
# A kernel head labels the pool only a few times, so each time the shift is followed to its end.
_ROUNDS_TO_SETTLE, _CAUTIOUS_STEP = 30, 0.7
_SUREST_SHARES = (0.5, 0.7, 0.9)


def sharpened(
    logits: np.ndarray,
    problem: Problem,
    mean: np.ndarray | None = None,
    rounds: int = _SHIFTING_ROUNDS,
    step: float = 1,
) -> np.ndarray:
    """Soft targets, shifted towards a given `mean`. Left alone, common classes swallow rare ones round by round."""
    targets = problem.soft_targets(problem.scores(logits, _SHARPENED))
    if mean is not None:
        for _ in range(rounds):
            logits = logits + step * _SHARPENED.temperature * problem.logit_gap(targets.mean(axis=0), mean)
            targets = problem.soft_targets(problem.scores(logits, _SHARPENED))
    return targets


class SelfTraining:
    """Under dropout, holds the network to its own sharpened predictions.

    They follow from the weights at the last evaluation, so a checkpoint need not hold them.
    """

    def __init__(
        self, network: Network, unlabelled: Unlabelled, train_targets: np.ndarray, problem: Problem, runtime: Runtime
    ) -> None:
        self.network, self.problem, self.runtime = network, problem, runtime
        self.inputs, self.weight = unlabelled.inputs, unlabelled.weight
        self._mean = problem.dense(train_targets).mean(axis=0) if unlabelled.has_train_shares else None
        self._examples, self._targets = network.encode(self.inputs), torch.empty(0)

    def renew_targets(self) -> None:
        logits = read_inputs(self.network, self.inputs, self.runtime)[:, :-1]
        self._targets = torch.from_numpy(sharpened(logits, self.problem, self._mean)).to(self.runtime.device)

    def loss(self, random: np.random.Generator, progress: float) -> Tensor:
        """The mean over a sample of the inputs."""
        rows = random.choice(len(self.inputs), min(len(self.inputs), _ROWS_PER_STEP), replace=False)
        with self.runtime.autocast():
            logits = self.network(to_device(self._examples.batch(rows), self.runtime.device))
        return self.weight * min(1, progress / _RISE) * self.problem.losses(logits.float(), self._targets[rows]).mean()


def _pseudo_labelled(
    logits: np.ndarray, problem: Problem, mean: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to learn from, and their targets in the form of `Problem.dense`."""
    soft = sharpened(logits, problem, mean, _ROUNDS_TO_SETTLE, _CAUTIOUS_STEP)
    if problem.takes_several:
        # Its surest rows are those without any label, and hard labels lose the rare ones.
        return np.arange(len(soft)), soft
    second, first = np.log(np.partition(soft, -2, axis=1)[:, -2:].clip(1e-30)).T
    rows = np.argsort(second - first, kind="stable")[: math.ceil(share * len(soft))]
    return rows, problem.dense(soft[rows].argmax(axis=1))


def self_trained_head(
    labelled: Tensor, pool: Tensor, layout: FeatureLayout, split: Split, loss: Loss, ridge: float, weight: float
) -> KernelHead:
    """From the features of the `split` and of a pool. In each round the head labels more of the pool for the next."""
    given = {name: values.numpy() for name, values in loss.labelled(split, np.arange(len(split))).items()}
    mean = given["targets"].clip(0).sum(axis=0) / (given["targets"] >= 0).sum(axis=0).clip(1)
    head = fit_kernel_head(labelled.__getitem__, layout, split, loss, ridge)
    for share in _SUREST_SHARES:
        logits = torch.cat([head(block.to(head.anchors.device)) for block in pool.split(_ROWS_PER_STEP)])
        rows, targets = _pseudo_labelled(logits.double().cpu().numpy(), loss.problem, mean, share)
        # The first row stands in for each of the pool's: only their soft targets and weights are read.
        both = split.take(np.pad(np.arange(len(split)), (0, len(rows))))
        weights = np.pad(given["weights"], (0, len(rows)), constant_values=weight) * loss.mean_weight
        both = replace(both, weights=weights, soft=np.concatenate([given["targets"], targets]))
        head = fit_kernel_head(
            torch.cat([labelled, pool[rows]]).__getitem__, layout, both, loss, ridge, labelled=len(split)
        )
    return head
