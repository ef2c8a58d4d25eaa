"""Scores from predictions.

An interval computes a score thousands of times, and scikit-learn's input checks make each call about twenty times
as slow as these sums. Property tests hold them to scikit-learn and SciPy.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cls_core.config.own_metric import LOWER_IS_BETTER


def direction(metric: str) -> int:
    """1 where higher is better, -1 where lower is."""
    return -1 if metric in ("loss", "mse") or metric.startswith(LOWER_IS_BETTER) else 1


def ratio(top: Any, bottom: Any) -> np.ndarray:
    """Zero where it is undefined."""
    return np.divide(top, bottom, out=np.zeros(np.shape(top)), where=np.asarray(bottom) != 0)


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's r, and zero for a constant prediction, where SciPy warns and gives NaN."""
    first, second = first - first.mean(), second - second.mean()
    return float(ratio(first @ second, np.sqrt((first @ first) * (second @ second))))


@dataclass(frozen=True)
class Counts:
    """For each class: the right predictions, all predictions, and the rows that truly have it."""

    right: np.ndarray
    said: np.ndarray
    true: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        return ratio(2 * self.right, self.said + self.true)

    @property
    def micro_f1(self) -> float:
        return float(ratio(2 * self.right.sum(), self.said.sum() + self.true.sum()))
