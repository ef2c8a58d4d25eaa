"""Learns from inputs without labels: under dropout, the network is held to its own sharpened predictions."""

import numpy as np
import torch
from torch import Tensor

from cls_core.runtime.device import Runtime
from cls_core.scoring.problem import UNCALIBRATED, Calibration, Problem
from cls_core.tasks.interface import Network, Unlabelled, to_device
from cls_core.training.inference import read_inputs

_SHARPENED = Calibration(0.5, UNCALIBRATED.threshold)
_ROWS_PER_STEP = 256
# The weight rises over this share of the steps, since early predictions are noise.
_RISE = 0.3
_SHIFTING_ROUNDS = 3


def sharpened(logits: np.ndarray, problem: Problem, mean: np.ndarray | None = None) -> np.ndarray:
    """Soft targets, shifted towards a given `mean`. Left alone, common classes swallow rare ones round by round."""
    targets = problem.soft_targets(problem.scores(logits, _SHARPENED))
    if mean is not None:
        for _ in range(_SHIFTING_ROUNDS):
            logits = logits + _SHARPENED.temperature * problem.logit_gap(targets.mean(axis=0), mean)
            targets = problem.soft_targets(problem.scores(logits, _SHARPENED))
    return targets


class SelfTraining:
    """Its targets follow from the weights at the last evaluation, so a checkpoint need not hold them."""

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
