"""A number for each row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cls_core.config.sections import Train
from cls_core.runtime.errors import InputError
from cls_core.scoring.metrics import correlation
from cls_core.scoring.problem import Calibration, Problem
from cls_core.scoring.spelling import Place, numbers

if TYPE_CHECKING:
    from torch import Tensor

_STRATA = 10
# Targets this many standard deviations apart are a third alike.
_AFFINITY_WIDTH = 0.5


@dataclass(frozen=True)
class Regression(Problem):
    """Squared error on standardised targets, so that one learning rate suits any unit."""

    kind = "regression"
    metrics = ("pearson", "spearman", "mse", "loss")
    probe_freedom = 0.5
    reads_magnitudes = True

    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def learn(cls, cells: Sequence[Any], source: str, place: Place, separator: str | None = None) -> Self:
        values = cls().encode(cells, place)
        if values.min() == values.max():
            raise InputError(f"{source}: every target is {values[0]:g}. Check data.label.")
        return cls(mean=float(values.mean()), scale=float(values.std()))

    def encode(self, cells: Sequence[Any], place: Place) -> np.ndarray:
        values = numbers(cells, place)
        rest = values[:-1]
        stands_out = len(rest) > 5 and abs(values[-1]) > 3 * np.abs(rest).max()
        if stands_out and math.isclose(values[-1], rest.sum(), rel_tol=1e-3):
            raise InputError(
                f"{place(len(rest))}: the target {cells[-1]!r} is the sum of all others. Remove the total row."
            )
        return values

    def spell(self, target: Any) -> Any:
        return float(target)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets.argsort(kind="stable").argsort() * min(_STRATA, len(targets) // 2) // len(targets)

    def check(self, settings: Train) -> None:
        super().check(settings)
        if settings.class_weights != "none":
            raise InputError("train.class_weights has no meaning for regression. Remove it.")

    def dense(self, targets: np.ndarray) -> np.ndarray:
        return ((targets[:, None] - self.mean) / self.scale).astype(np.float32)

    def losses(self, logits: Tensor, dense: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return (logits - dense).square()[:, 0]

    def affinity(self, dense: Tensor) -> Tensor:
        return (-((dense - dense.T) / _AFFINITY_WIDTH).square()).exp()

    def scores(self, logits: Any, calibration: Calibration) -> Any:
        return logits * self.scale + self.mean

    def output_scale(self, calibration: Calibration) -> tuple[float, float]:
        return self.scale, self.mean

    def soft_targets(self, scores: np.ndarray) -> np.ndarray:
        return self.dense(scores[:, 0])

    def doubts(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """A half where a row is off by three times the usual error."""
        errors = np.abs(scores[:, 0] - targets)
        return errors / (errors + 3 * np.median(errors) + 1e-12)

    def decide(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        return scores[:, 0]

    def measure(self, predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        from scipy.stats import rankdata

        return {
            "pearson": correlation(predicted, targets),
            "spearman": correlation(rankdata(predicted), rankdata(targets)),
            "mse": float(np.mean((predicted - targets) ** 2)),
        }

    def _brier_scores(
        self, scores: np.ndarray, targets: np.ndarray, metric: str | None, calibration: Calibration
    ) -> np.ndarray:
        return 1 - np.square((scores[:, 0] - targets) / self.scale) / 2
