"""Learns from inputs without labels: under dropout, the network is held to its own sharpened predictions."""

import numpy as np
import torch
from torch import Tensor

from cls_core.data.dataset import Inputs
from cls_core.runtime.device import Runtime
from cls_core.scoring.problem import UNCALIBRATED, Calibration, Problem
from cls_core.tasks.interface import Network, to_device
from cls_core.training.inference import read_inputs

_SHARPENED = Calibration(0.5, UNCALIBRATED.threshold)
_ROWS_PER_STEP = 256
# The weight rises over this share of the steps, since early predictions are noise.
_RISE = 0.3


class SelfTraining:
    """Its targets follow from the weights at the last evaluation, so a checkpoint need not hold them."""

    def __init__(self, network: Network, inputs: Inputs, weight: float, problem: Problem, runtime: Runtime) -> None:
        self.network, self.inputs, self.weight, self.problem, self.runtime = network, inputs, weight, problem, runtime
        self._examples, self._targets = network.encode(inputs), torch.empty(0)

    def renew_targets(self) -> None:
        logits = read_inputs(self.network, self.inputs, self.runtime)[:, :-1]
        targets = self.problem.soft_targets(self.problem.scores(logits, _SHARPENED))
        self._targets = torch.from_numpy(targets).to(self.runtime.device)

    def loss(self, random: np.random.Generator, progress: float) -> Tensor:
        """The mean over a sample of the inputs."""
        rows = random.choice(len(self.inputs), min(len(self.inputs), _ROWS_PER_STEP), replace=False)
        with self.runtime.autocast():
            logits = self.network(to_device(self._examples.batch(rows), self.runtime.device))
        return self.weight * min(1, progress / _RISE) * self.problem.losses(logits.float(), self._targets[rows]).mean()
