"""Scores from predictions. NumPy only, since intervals resample them thousands of times."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cls_core.config.schema import Metric, Problem
from cls_core.runtime.errors import InputError
from cls_core.scoring.problem import Labels

# Each problem's default comes first.
METRICS: dict[Problem, tuple[Metric, ...]] = {
    "single_label": ("accuracy", "macro_f1", "micro_f1", "kappa", "mcc", "loss"),
    "multi_label": ("micro_f1", "macro_f1", "accuracy", "loss"),
    "regression": ("pearson", "spearman", "mse", "loss"),
}


def direction(metric: str) -> int:
    """1 where higher is better, -1 where lower is."""
    return -1 if metric in ("loss", "mse") else 1


def choose_metric(asked: Metric | None, problem: Problem) -> Metric:
    if asked is not None and asked not in METRICS[problem]:
        raise InputError(
            f"train.metric: {asked} does not fit {problem} data. Choose from {', '.join(METRICS[problem])}."
        )
    return asked or METRICS[problem][0]


@dataclass(frozen=True)
class Outcomes:
    """For each row, the prediction (in the form of the targets) and its loss."""

    predicted: np.ndarray
    losses: np.ndarray

    def take(self, indices: np.ndarray) -> "Outcomes":
        return Outcomes(self.predicted[indices], self.losses[indices])


def _ratio(top: Any, bottom: Any) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros(np.shape(top)), where=np.asarray(bottom) != 0)


def _counts(predicted: np.ndarray, targets: np.ndarray, classes: int) -> tuple[np.ndarray, ...]:
    """Per class: right predictions, all predictions, and true rows."""
    if targets.ndim == 2:
        counts = [(predicted & targets).sum(axis=0), predicted.sum(axis=0), targets.sum(axis=0)]
    else:
        counts = [np.bincount(part, minlength=classes) for part in (targets[predicted == targets], predicted, targets)]
    return tuple(count.astype(float) for count in counts)


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(_ratio(first @ second, np.sqrt((first @ first) * (second @ second))))


def _ranks(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def decision_metrics(predicted: np.ndarray, targets: np.ndarray, labels: Labels) -> dict[str, float]:
    if labels.problem == "regression":
        return {
            "pearson": _pearson(predicted, targets),
            "spearman": _pearson(_ranks(predicted), _ranks(targets)),
            "mse": float(np.mean((predicted - targets) ** 2)),
        }
    right, said, true = _counts(predicted, targets, labels.outputs)
    seen = said + true > 0
    scores = {
        "accuracy": (predicted == targets).reshape(len(targets), -1).all(axis=1).mean(),
        "macro_f1": _ratio(_ratio(2 * right, said + true).sum(), seen.sum()),
        "micro_f1": _ratio(2 * right.sum(), said.sum() + true.sum()),
    }
    if labels.problem == "single_label":
        squared = float(len(targets)) ** 2
        above_chance = right.sum() * len(targets) - said @ true
        scores["kappa"] = _ratio(above_chance, squared - said @ true)
        scores["mcc"] = _ratio(above_chance, np.sqrt((squared - said @ said) * (squared - true @ true)))
    return {name: float(value) for name, value in scores.items()}


def score(outcomes: Outcomes, targets: np.ndarray, labels: Labels) -> dict[str, float]:
    return {**decision_metrics(outcomes.predicted, targets, labels), "loss": float(outcomes.losses.mean())}


def per_class(predicted: np.ndarray, targets: np.ndarray, labels: Labels) -> list[dict[str, Any]]:
    if labels.problem == "regression":
        return []
    right, said, true = _counts(predicted, targets, labels.outputs)
    columns = zip(
        labels.names, _ratio(right, said), _ratio(right, true), _ratio(2 * right, said + true), true, strict=True
    )
    return [
        {"label": name, "precision": float(precision), "recall": float(recall), "f1": float(f1), "support": int(rows)}
        for name, precision, recall, f1, rows in columns
    ]


def confusions(predicted: np.ndarray, targets: np.ndarray, labels: Labels) -> list[dict[str, Any]]:
    """The confusion matrix's non-zero cells, largest first. With many classes the full one is huge."""
    if labels.problem != "single_label":
        return []
    pairs, counts = np.unique(np.stack([targets, predicted], axis=1), axis=0, return_counts=True)
    return [
        {"true": labels.names[pairs[i, 0]], "predicted": labels.names[pairs[i, 1]], "count": int(counts[i])}
        for i in np.argsort(-counts, kind="stable")
    ]
