"""Starts the head from a linear fit on frozen features, so that a random head cannot distort the encoder."""

import numpy as np
import torch
from torch import Tensor

from cls_core.data.dataset import Split
from cls_core.runtime.device import Runtime
from cls_core.runtime.recent import Recent
from cls_core.tasks.interface import Setup
from cls_core.training.inference import infer
from cls_core.training.loss import Loss

_MIN_SAMPLE, _MAX_SAMPLE, _SAMPLE_PER_OUTPUT = 2000, 10_000, 30
_ITERATIONS = 50
# Features that barely vary are not magnified without end: the encoder's dropout would swamp them.
_MIN_SPREAD = 0.2
# Inverse strength of the L2 penalty, for features of unit length.
_FREEDOM = {"single_label": 3.0, "multi_label": 10.0, "regression": 0.5}

_heads: Recent[dict[str, Tensor]] = Recent(16)


def _fit(features: Tensor, targets: Tensor, loss: Loss) -> dict[str, Tensor]:
    centre = features.mean(dim=0)
    spread, whole = (part.square().sum(dim=1).mean().sqrt() for part in (features - centre, features))
    length = torch.maximum(spread, _MIN_SPREAD * whole).clamp(min=1e-6)
    scaled = (features - centre) / length
    outputs, problem = loss.labels.outputs, loss.labels.problem
    weight = features.new_zeros(outputs, features.shape[1], requires_grad=True)
    bias = features.new_zeros(outputs, requires_grad=True)
    per_label = outputs if problem == "multi_label" else 1
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        # The slight penalty on the bias keeps a class that the sample lacks within reach.
        penalty = weight.square().sum() / (2 * _FREEDOM[problem]) + 1e-3 * bias.square().sum()
        value = (per_label * loss(scaled @ weight.T + bias, targets) + penalty) / len(scaled)
        value.backward()
        return value.detach()

    optimizer.step(objective)
    return {"weight": weight.detach() / length, "bias": bias.detach(), "centre": centre}


def probe_head(setup: Setup, train: Split, loss: Loss, runtime: Runtime) -> None:
    network = setup.network

    def fit() -> dict[str, Tensor]:
        size = np.clip(_SAMPLE_PER_OUTPUT * loss.labels.outputs, _MIN_SAMPLE, _MAX_SAMPLE)
        rows = np.sort(np.random.default_rng(0).permutation(len(train))[:size])
        features = torch.from_numpy(infer(network, setup.train, runtime, rows, network.features))
        return _fit(features.to(runtime.device), loss.as_tensor(train.targets[rows]).to(runtime.device), loss)

    key = (setup.features_key, train.fingerprint, str(loss.labels), loss.weights is None, runtime)
    network.head.load_state_dict(fit() if setup.features_key is None else _heads.get(key, fit))
