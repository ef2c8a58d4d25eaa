"""One class for each row. A target is the class's number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import softmax

from cls_core.config.sections import Metric, Train
from cls_core.runtime.errors import InputError, listing
from cls_core.scoring.classes import Classes, factors_like
from cls_core.scoring.metrics import Counts, ratio
from cls_core.scoring.problem import Calibration
from cls_core.scoring.spelling import Label, Place, label_key

if TYPE_CHECKING:
    from torch import Tensor

# A least-squares head that aims at this margin needs a temperature near 1.
_IDEAL_MARGIN = 8.0
# How much of a class's rarity its offset makes up for. At 1, all classes count as equally frequent.
_LEVELLINGS = (0, 0.25, -0.25, 0.5, -0.5, 0.75, 1, 1.25, 1.5)
_DRAWN_LABELS = 5000
# Where one class has more than this share of the rows, accuracy rewards ignoring the others.
_LOPSIDED_SHARE = 0.9


@dataclass(frozen=True)
class SingleLabel(Classes):
    """Softmax and cross-entropy."""

    kind = "single_label"
    metrics = ("accuracy", "macro_f1", "micro_f1", "kappa", "mcc", "loss")
    probe_freedom = 3.0

    # Of two classes, the number of the one that is looked for.
    positive: int | None = None

    @classmethod
    def learn(cls, cells: Sequence[Any], source: str, place: Place, separator: str | None = None) -> Self:
        return cls().with_labels_of(cells, source)

    def with_positive(self, asked: Label | None, targets: np.ndarray) -> Self:
        if self.outputs != 2:
            return super().with_positive(asked, targets)
        first, second = self.support(targets)
        positive = int(second <= first) if asked is None else self.positions.get(label_key(asked), 2)
        if positive >= 2:
            raise InputError(f"data.positive: there is no class {asked!r}. Choose from {listing(self.names)}.")
        return replace(self, positive=positive)

    def metric_notes(self) -> list[str]:
        if self.positive is None or not self.further or self.further.name != "average_precision":
            return []
        return [f"average_precision is that of the class {self.names[self.positive]!r} (see data.positive)."]

    def encode(self, cells: Sequence[Any], place: Place) -> np.ndarray:
        return np.array([self.positions[label_key(cell)] for cell in cells], dtype=np.int64)

    def spell(self, target: Any) -> Any:
        return self.names[target] if target < self.outputs else self.unseen[target - self.outputs]

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def memberships(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(targets)), targets

    def name_targets(self) -> np.ndarray:
        return np.arange(self.outputs)

    def dense(self, targets: np.ndarray) -> np.ndarray:
        return (targets[:, None] == np.arange(self.outputs)).astype(np.float32)

    def losses(self, logits: Tensor, dense: Tensor, class_weights: Tensor | None = None) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, dense, class_weights, reduction="none")

    def affinity(self, dense: Tensor) -> Tensor:
        return dense @ dense.T

    def ideal_logits(self, dense: Tensor) -> Tensor:
        return _IDEAL_MARGIN * dense

    def _balancing_weights(self, targets: np.ndarray) -> np.ndarray:
        return len(targets) / (self.outputs * np.maximum(self.support(targets), 1))

    def _chance_level(self) -> float:
        return 1 / self.outputs

    def _commonest(self, targets: np.ndarray) -> np.ndarray:
        return np.array(self.support(targets).argmax())

    def metric_for_rare_classes(self, targets: np.ndarray) -> Metric | None:
        return "macro_f1" if self.support(targets).max() > _LOPSIDED_SHARE * len(targets) else None

    def _rarity(self, targets: np.ndarray) -> np.ndarray:
        return -np.log(self.support(targets) + 1)

    def _fit_decisions(
        self, scores: np.ndarray, targets: np.ndarray, settings: Train, given: Calibration
    ) -> Calibration:
        is_further = self.further is not None and not self.further.needs_scores
        # For accuracy, nothing beats the likeliest class.
        if settings.offsets is not None or not (is_further or settings.metric in ("macro_f1", "kappa", "mcc")):
            return given
        bias, rarity, draws = self._bias(scores, targets), self._rarity(targets), -(-_DRAWN_LABELS // len(scores))
        # Each row's probabilities sum to 1, so evenly spread points on their running total draw labels for every row.
        points = (np.arange(len(scores) * draws) + np.random.default_rng(0).random(len(scores) * draws)) / draws
        rows, drawn = np.divmod(np.searchsorted(self.shifted(scores, bias).cumsum()[:-1], points), self.outputs)
        offsets = max(
            (bias + levelling * rarity for levelling in _LEVELLINGS),
            key=lambda offsets: self.merit((scores * np.exp(offsets)).argmax(axis=1)[rows], drawn, settings.metric),
        )
        return replace(given, offsets=(offsets - offsets.mean()).round(3).tolist())

    def scores(self, logits: Any, calibration: Calibration) -> Any:
        scaled = logits / calibration.temperature
        return softmax(scaled, axis=1) if isinstance(logits, np.ndarray) else scaled.softmax(dim=1)

    def shifted(self, scores: Any, offsets: Sequence[float] | np.ndarray) -> Any:
        if not len(offsets):
            return scores
        odds = scores * factors_like(scores, offsets)
        return odds / odds.sum(1)[:, None]

    def decide(self, scores: Any, calibration: Calibration) -> Any:
        return self.shifted(scores, calibration.offsets).argmax(1)

    def shortfalls(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        logs = np.log(self.shifted(scores, calibration.offsets).clip(1e-300))
        return logs.max(axis=1, keepdims=True) - logs

    def closeness(self, scores: np.ndarray, calibration: Calibration, weights: np.ndarray) -> np.ndarray:
        """One minus the margin between the two likeliest classes."""
        two = np.argpartition(-(shifted := self.shifted(scores, calibration.offsets)), 1, axis=1)[:, :2]
        first, second = np.take_along_axis(shifted, two, axis=1).T
        return (1 - (first - second)) * weights[two].mean(axis=1)

    def certainty(self, scores: Any, calibration: Calibration) -> Any:
        decided = self.decide(scores, calibration)[:, None]
        found = np.take_along_axis(scores, decided, 1) if isinstance(scores, np.ndarray) else scores.gather(1, decided)
        return found[:, 0]

    def doubts(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        is_given = self.dense(targets) > 0
        rival, given = np.where(is_given, 0, scores).max(axis=1), np.where(is_given, scores, 0).max(axis=1)
        return rival / (rival + given)

    def counts(self, predicted: np.ndarray, targets: np.ndarray) -> Counts:
        classes = max(self.outputs, int(targets.max()) + 1)
        parts = (targets[predicted == targets], predicted, targets)
        return Counts(*(np.bincount(part, minlength=classes).astype(float) for part in parts))

    def measure(self, predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        counts, rows = self.counts(predicted, targets), float(len(targets))
        said, true = counts.said, counts.true
        above_chance = counts.right.sum() * rows - said @ true
        return {
            "accuracy": float(counts.right.sum() / rows),
            # As scikit-learn: over the classes that the rows have or the model names.
            "macro_f1": float(counts.f1[said + true > 0].mean()),
            "micro_f1": counts.micro_f1,
            "kappa": float(ratio(above_chance, rows**2 - said @ true)),
            "mcc": float(ratio(above_chance, np.sqrt((rows**2 - said @ said) * (rows**2 - true @ true)))),
        }

    def _brier_scores(
        self, scores: np.ndarray, targets: np.ndarray, metric: str | None, calibration: Calibration
    ) -> np.ndarray:
        if metric == "macro_f1" and calibration.offsets:
            # With offsets it no longer matters which classes the model leans to, so all are made equally frequent.
            scores = self.shifted(scores, self._bias(scores, targets) + self._rarity(targets))
        errors = (np.square(scores - self.dense(targets)).sum(axis=1) + (targets >= self.outputs)) / 2
        if metric == "macro_f1":
            weights = 1 / np.bincount(targets)[targets]
            errors *= weights / weights.mean()
        return 1 - errors

    def confusions(self, predicted: np.ndarray, targets: np.ndarray) -> list[dict[str, Any]]:
        pairs, counts = np.unique(np.stack([targets, predicted], axis=1), axis=0, return_counts=True)
        return [
            {"true": self.spell(pairs[cell, 0]), "predicted": self.spell(pairs[cell, 1]), "count": int(counts[cell])}
            for cell in np.argsort(-counts, kind="stable")
        ]
