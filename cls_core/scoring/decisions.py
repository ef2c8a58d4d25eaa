"""From logits to probabilities and decisions, with the temperature and threshold fitted on dev."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax

from cls_core.config.schema import Train
from cls_core.scoring.metrics import Outcomes, decision_metrics
from cls_core.scoring.problem import Labels

_TEMPERATURE_RANGE = (0.05, 20.0)
_MAX_FITTED_LOGITS = 1_000_000
# Nearest to one half first, which settles ties.
_THRESHOLDS = sorted((step / 20 for step in range(1, 20)), key=lambda value: abs(value - 0.5))


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    threshold: float = 0.5


def row_losses(logits: np.ndarray, targets: np.ndarray, labels: Labels, smoothing: float = 0.0) -> np.ndarray:
    logits = logits.astype(np.float64)
    if labels.problem == "regression":
        return (logits[:, 0] - (targets - labels.mean) / labels.scale) ** 2
    if labels.problem == "multi_label":
        soft = targets * (1 - smoothing) + smoothing / 2
        return (np.logaddexp(0, logits) - logits * soft).mean(axis=1)
    logs = log_softmax(logits, axis=1)
    return -(1 - smoothing) * logs[np.arange(len(targets)), targets] - smoothing * logs.mean(axis=1)


def probabilities(logits: np.ndarray, labels: Labels, temperature: float) -> np.ndarray:
    scaled = logits.astype(np.float64) / temperature
    return expit(scaled) if labels.problem == "multi_label" else softmax(scaled, axis=1)


def decide(logits: np.ndarray, labels: Labels, calibration: Calibration) -> np.ndarray:
    if labels.problem == "regression":
        return logits[:, 0].astype(np.float64) * labels.scale + labels.mean
    if labels.problem == "multi_label":
        return probabilities(logits, labels, calibration.temperature) >= calibration.threshold
    return logits.argmax(axis=1)


def judge(logits: np.ndarray, targets: np.ndarray, labels: Labels, calibration: Calibration) -> Outcomes:
    return Outcomes(decide(logits, labels, calibration), row_losses(logits, targets, labels))


def _fit_temperature(logits: np.ndarray, targets: np.ndarray, labels: Labels) -> float:
    stride = -(-logits.size // _MAX_FITTED_LOGITS)
    logits, targets = logits[::stride], targets[::stride]
    # As in Platt scaling: a small dev set without mistakes must not make the model certain.
    smoothing = 1 / (targets.size + 2)
    fit = minimize_scalar(
        lambda log_t: row_losses(logits / np.exp(log_t), targets, labels, smoothing).mean(),
        bounds=np.log(_TEMPERATURE_RANGE),
        options={"xatol": 1e-2},
    )
    return round(float(np.exp(fit.x)), 4)


def calibrate(logits: np.ndarray, targets: np.ndarray, labels: Labels, settings: Train) -> Calibration:
    """Fit on dev whichever of the two the config leaves open."""
    if labels.problem == "regression":
        return Calibration()
    temperature = settings.temperature or _fit_temperature(logits, targets, labels)
    if settings.threshold is not None:
        return Calibration(temperature, settings.threshold)
    if labels.problem == "single_label":
        return Calibration(temperature)
    metric = settings.metric if settings.metric in ("macro_f1", "accuracy") else "micro_f1"
    chances = probabilities(logits, labels, temperature)
    best = max(_THRESHOLDS, key=lambda cut: decision_metrics(chances >= cut, targets, labels)[metric])
    return Calibration(temperature, best)
