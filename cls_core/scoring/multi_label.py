"""Any number of labels for each row. A target is a row of booleans or, where some are unknown, of 1, 0 and -1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import expit, logit

from cls_core.config.sections import Train
from cls_core.runtime.errors import InputError
from cls_core.scoring.classes import Classes, factors_like
from cls_core.scoring.metrics import Counts
from cls_core.scoring.problem import Calibration
from cls_core.scoring.spelling import Flags, Place, label_key, members

if TYPE_CHECKING:
    from torch import Tensor

MAX_CELLS = 500_000_000
# Nearest to one half first, which settles ties.
_THRESHOLDS = sorted((step / 20 for step in range(1, 20)), key=lambda value: abs(value - 0.5))
_THRESHOLDS += [0.03, 0.02, 0.01, 0.005, 0.002, 0.001]
# A label with this many held-out rows gets a threshold half way between its own and the common one.
_ROWS_FOR_HALF = 10
# A least-squares head that aims at these logits needs a temperature near 1. They are not symmetric because it
# pulls the rare positives towards the many negatives.
_IDEAL_ABSENT, _IDEAL_PRESENT = -6.0, 9.0


@dataclass(frozen=True)
class MultiLabel(Classes):
    """A sigmoid for each label, binary cross-entropy, and a threshold that offsets may move for each."""

    kind = "multi_label"
    metrics = ("micro_f1", "macro_f1", "accuracy", "loss")
    probe_freedom = 10.0
    takes_several = True

    # What divides the labels of a cell that is not a list.
    separator: str | None = None

    @property
    def decisions_per_row(self) -> int:
        return self.outputs

    @classmethod
    def learn(cls, cells: Sequence[Any], source: str, place: Place, separator: str | None = None) -> Self:
        return cls(separator=separator).with_labels_of(cells, source)

    @classmethod
    def is_missing(cls, cell: Any) -> bool:
        """An empty cell is a valid empty set."""
        return cell is None

    def labels_in(self, cells: Sequence[Any]) -> list[Any]:
        return [member for cell in cells for member in members(cell, self.separator)]

    def encode(self, cells: Sequence[Any], place: Place) -> np.ndarray:
        """Unseen labels get columns after the model's own."""
        width = len(self.all_names)
        if len(cells) * width > MAX_CELLS:
            raise InputError(
                f"{place(0)}: {len(cells):,} rows of {width:,} labels pass the limit of {MAX_CELLS:,} for their "
                "product. Use fewer rows, or drop rare labels."
            )
        targets = np.zeros((len(cells), width), dtype=np.int8)
        for row, cell in enumerate(cells):
            for key in map(label_key, cell.unknown) if isinstance(cell, Flags) else ():
                if key in self.positions:
                    targets[row, self.positions[key]] = -1
            for member in members(cell, self.separator):
                targets[row, self.positions[label_key(member)]] = True
        return targets if targets.min(initial=0) < 0 else targets.view(bool)

    def spell(self, target: Any) -> Any:
        names = self.all_names
        present, unknown = ([names[index] for index in np.flatnonzero(found)] for found in (target > 0, target < 0))
        return Flags(present, unknown) if unknown else present

    def where_known(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return values if targets.dtype == bool else values * (targets[:, : self.outputs] >= 0)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A row goes with its rarest label."""
        strata = np.full(len(targets), -1)
        for label in np.argsort(-(present := targets > 0).sum(axis=0), kind="stable"):
            strata[present[:, label]] = label
        return strata

    def memberships(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, labels = np.nonzero(targets > 0)
        return rows, labels

    def name_targets(self) -> np.ndarray:
        return np.eye(self.outputs, dtype=bool)

    def dense(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, : self.outputs].astype(np.float32)

    def losses(self, logits: Tensor, dense: Tensor, class_weights: Tensor | None = None) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        each = binary_cross_entropy_with_logits(logits, dense.clamp(min=0), pos_weight=class_weights, reduction="none")
        return (each * (dense >= 0)).mean(dim=1)

    def affinity(self, dense: Tensor) -> Tensor:
        dense = dense.clamp(min=0)
        shared, sizes = dense @ dense.T, dense.sum(dim=1)
        return shared / (sizes[:, None] + sizes - shared).clamp(min=1)

    def logit_gap(self, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return super().logit_gap(found, wanted) - super().logit_gap(1 - found, 1 - wanted)

    def ideal_logits(self, dense: Tensor) -> Tensor:
        """A closed form cannot skip an unknown label. It gets the mean, and the known ones are stretched to make up."""
        if not (is_known := dense >= 0).all():
            counts = is_known.sum(dim=0).clamp(min=1)
            mean = dense.clamp(min=0).sum(dim=0) / counts
            dense = mean + is_known * (dense - mean) * len(dense) / counts
        return _IDEAL_ABSENT + (_IDEAL_PRESENT - _IDEAL_ABSENT) * dense

    def _balancing_weights(self, targets: np.ndarray) -> np.ndarray:
        positives = self.support(targets)
        return np.maximum((targets[:, : self.outputs] == 0).sum(axis=0), 1) / np.maximum(positives, 1)

    def _commonest(self, targets: np.ndarray) -> np.ndarray:
        sets, counts = np.unique(np.packbits(targets[:, : self.outputs] > 0, axis=1), axis=0, return_counts=True)
        return np.unpackbits(sets[counts.argmax()], count=self.outputs).astype(bool)

    def _chance_level(self) -> float:
        return 0.5

    def _fit_decisions(
        self, scores: np.ndarray, targets: np.ndarray, settings: Train, given: Calibration
    ) -> Calibration:
        if settings.threshold is not None:
            return given
        shifted = self.shifted(scores := self.where_known(scores, targets), given.offsets)
        common = max(_THRESHOLDS, key=lambda cut: self.merit(shifted >= cut, targets, settings.metric))
        # Under the other metrics, one threshold for all labels is the best.
        if settings.offsets is not None or settings.metric not in ("macro_f1", "weighted_f1"):
            return replace(given, threshold=common)
        bias, support = self._bias(scores, targets), self.support(targets)
        expected_hits = -np.sort(-self.shifted(scores, bias), axis=0).cumsum(axis=0)
        best_f1 = (2 * expected_hits / (np.arange(1, len(scores) + 1)[:, None] + expected_hits[-1])).max(axis=0)
        # A label's F1 is highest when its threshold is half of that F1 (Lipton et al. 2014).
        own = logit(best_f1.clip(1e-6) / 2) - bias
        offsets = (logit(common) - own) * support / (support + _ROWS_FOR_HALF)
        return replace(given, threshold=common, offsets=offsets.round(3).tolist())

    def scores(self, logits: Any, calibration: Calibration) -> Any:
        scaled = logits / calibration.temperature
        return expit(scaled) if isinstance(logits, np.ndarray) else scaled.sigmoid()

    def shifted(self, scores: Any, offsets: Sequence[float] | np.ndarray) -> Any:
        if not len(offsets):
            return scores
        present = scores * factors_like(scores, offsets)
        return present / (present + (1 - scores))

    def decide(self, scores: Any, calibration: Calibration) -> Any:
        return self.shifted(scores, calibration.offsets) >= calibration.threshold

    def shortfalls(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        gaps = self.evidence(np.array(calibration.threshold)) - self.evidence(self.shifted(scores, calibration.offsets))
        return gaps.clip(0)

    def closeness(self, scores: np.ndarray, calibration: Calibration, weights: np.ndarray) -> np.ndarray:
        """The labels' variances, which add up to how much the row's answer would surprise."""
        return 4 * (scores * (1 - scores)) @ weights

    def certainty(self, scores: Any, calibration: Calibration) -> Any:
        """The chance that every label's decision is right, were they independent."""
        is_said = 1.0 * self.decide(scores, calibration)
        return (is_said * scores + (1 - is_said) * (1 - scores)).prod(1)

    def doubts(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.where_known(np.abs(scores - self.dense(targets)), targets).max(axis=1)

    def counts(self, predicted: np.ndarray, targets: np.ndarray) -> Counts:
        predicted, targets = self.where_known(predicted, targets), targets > 0
        never_said = (0, targets.shape[1] - self.outputs)
        right, said = (
            np.pad(part.sum(axis=0), never_said) for part in (predicted & targets[:, : self.outputs], predicted)
        )
        return Counts(right.astype(float), said.astype(float), targets.sum(axis=0).astype(float))

    def mistakes(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        predicted, targets = self.where_known(predicted, targets), targets > 0
        return (predicted != targets[:, : self.outputs]).any(axis=1) | targets[:, self.outputs :].any(axis=1)

    def measure(self, predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        counts = self.counts(predicted, targets)
        # As scikit-learn: every label of the model counts, also one that these rows lack.
        counted = (np.arange(len(counts.true)) < self.outputs) | (counts.true > 0)
        return {
            "accuracy": float(np.mean(~self.mistakes(predicted, targets))),
            "macro_f1": float(counts.f1[counted].mean()),
            "micro_f1": counts.micro_f1,
        }

    def _brier_scores(
        self, scores: np.ndarray, targets: np.ndarray, metric: str | None, calibration: Calibration
    ) -> np.ndarray:
        errors, positives = self.where_known(np.square(scores - self.dense(targets)), targets), self.support(targets)
        if metric == "macro_f1":
            return 1 - (errors * len(targets) / np.maximum(positives, 1)).mean(axis=1) / 2
        return 1 - errors.sum(axis=1) * len(targets) / max(2 * positives.sum(), 1)
