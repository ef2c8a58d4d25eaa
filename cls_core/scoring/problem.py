"""What a model is asked to predict. Everything that depends on the kind of problem is a method here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from cls_core.config.own_metric import is_own
from cls_core.config.sections import Metric, ProblemKind, Train
from cls_core.runtime.errors import InputError
from cls_core.scoring.metrics import direction
from cls_core.scoring.spelling import Label, Place, is_blank

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Calibration:
    """What is fitted on held-out rows after training: it turns logits into probabilities and decisions."""

    temperature: float
    threshold: float
    # One for each class, or none. They move the decisions, and leave the probabilities as they are.
    offsets: list[float] = field(default_factory=list)


UNCALIBRATED = Calibration(1.0, 0.5)
# A label that training lacked has the probability 0, which scikit-learn's `log_loss` clips to the same value.
_LOSS_OF_THE_IMPOSSIBLE = -np.log(np.finfo(float).eps)


@dataclass(frozen=True)
class ScoredRows:
    """For each row: the prediction (in the form of the targets), its loss, and one minus its scaled Brier score."""

    predicted: np.ndarray
    losses: np.ndarray
    brier_scores: np.ndarray
    # How sure each prediction is, and how like the training data its row, where those are known.
    certainty: np.ndarray | None = None
    familiarity: np.ndarray | None = None
    # All probabilities, kept only for a metric that needs them.
    scores: np.ndarray | None = None
    # As `Problem.shortfalls`, kept only to choose the offsets for a least recall.
    shortfalls: np.ndarray | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def take(self, indices: np.ndarray) -> ScoredRows:
        return ScoredRows(**{name: array[indices] for name, array in self.arrays().items()})

    @classmethod
    def joined(cls, parts: Sequence[ScoredRows]) -> ScoredRows:
        shared = [name for name in parts[0].arrays() if all(name in part.arrays() for part in parts)]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in shared})


@dataclass(frozen=True)
class HeldOut:
    """A model's outcomes on rows that it was not trained on, under the calibration that was fitted to them."""

    outcomes: ScoredRows
    targets: np.ndarray
    groups: np.ndarray
    calibration: Calibration


@dataclass(frozen=True)
class FurtherMetric:
    """A score that is computed only because the config asks for it."""

    name: str
    # From the problem, some rows' outcomes and their targets.
    function: Callable[[Problem, ScoredRows, np.ndarray], float]
    needs_scores: bool = False
    # Of a user's own function, a digest of its source.
    version: str = ""


@dataclass(frozen=True)
class Problem(ABC):
    """The labels of one data set, with the targets, loss, metrics and decisions that suit them."""

    kind: ClassVar[ProblemKind]
    # The default comes first.
    metrics: ClassVar[tuple[Metric, ...]]
    further_metrics: ClassVar[tuple[Metric, ...]] = ()
    # Inverse strength of the probe's L2 penalty, for features of unit length.
    probe_freedom: ClassVar[float]
    # Whether the size of the encoder's output is read as a value, so that dropout in it would shift predictions.
    reads_magnitudes: ClassVar[bool] = False

    # Whether a row can have several labels.
    takes_several: ClassVar[bool] = False

    # As the data spells them, one for each output. Regression has none.
    names: list[Label] = field(default_factory=list)
    further: FurtherMetric | None = field(default=None, kw_only=True, repr=False, compare=False)

    @property
    def outputs(self) -> int:
        return len(self.names) or 1

    @property
    def decisions_per_row(self) -> int:
        """How many separate decisions a row's loss is the mean of."""
        return 1

    # From cells to targets, and back.

    @classmethod
    @abstractmethod
    def learn(cls, cells: Sequence[Any], source: str, place: Place, separator: str | None = None) -> Self:
        """The problem that the training cells pose. None of them is missing."""

    @classmethod
    def is_missing(cls, cell: Any) -> bool:
        return is_blank(cell)

    def meeting(self, cells: Sequence[Any]) -> Self:
        """This problem, able to encode the labels in these cells that training lacked."""
        return self

    def with_unseen_as_known(self) -> Self:
        return self

    def with_positive(self, asked: Label | None, targets: np.ndarray) -> Self:
        """With the class that `data.positive` names, or else the rarer of two in these targets."""
        if asked is not None:
            raise InputError("data.positive is for single-label data with two classes, and this is not. Remove it.")
        return self

    def metric_notes(self) -> list[str]:
        """What a reader must know to understand the scores."""
        return []

    @abstractmethod
    def encode(self, cells: Sequence[Any], place: Place) -> np.ndarray: ...

    @abstractmethod
    def spell(self, target: Any) -> Any:
        """The inverse of `encode`, for one row."""

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A number for each row. A split shares out the rows of each number evenly."""

    def memberships(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which row has which label, as two arrays of equal length."""
        return np.empty(0, int), np.empty(0, int)

    def support(self, targets: np.ndarray) -> np.ndarray:
        """How many rows have each of `names`."""
        return np.bincount(self.memberships(targets)[1], minlength=len(self.names))[: len(self.names)]

    def where_known(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The values, one for each output of each row, with zeros where the targets do not say what is right."""
        return values

    def name_targets(self) -> np.ndarray | None:
        """The target of each class name, were it a text."""
        return None

    # Training.

    def choose_metric(self, asked: Metric | None) -> Metric:
        fitting = self.metrics + self.further_metrics
        if asked is not None and asked not in fitting and not is_own(asked):
            raise InputError(f"train.metric: {asked} does not fit {self.kind} data. Choose from {', '.join(fitting)}.")
        return asked or self.metrics[0]

    def metric_for_rare_classes(self, targets: np.ndarray) -> Metric | None:
        """One to take in place of the default, if that would hardly see the rarer classes of these rows."""
        return None

    def plain_metric(self, asked: Metric | None) -> Metric:
        """The asked one if `measure` gives it, else the default."""
        return asked if asked and asked in self.metrics and asked != "loss" else self.metrics[0]

    def check(self, settings: Train) -> None:
        """Refuse the settings that have no meaning for this problem."""
        self.choose_metric(settings.metric)
        if settings.threshold is not None and not self.takes_several:
            raise InputError(f"train.threshold is for multi-label data, and this is {self.kind}. Remove it.")

    @abstractmethod
    def dense(self, targets: np.ndarray) -> np.ndarray:
        """The targets as one column of floats for each output: what the loss takes."""

    def soft_targets(self, scores: np.ndarray) -> np.ndarray:
        """Another model's scores in the form of `dense`."""
        return scores.astype(np.float32)

    def logit_gap(self, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """About what must be added to the logits for their mean soft target to go from one to the other."""
        return wanted - found

    @abstractmethod
    def losses(self, logits: Tensor, dense: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """One loss for each row."""

    @abstractmethod
    def affinity(self, dense: Tensor) -> Tensor:
        """For each pair of rows, how alike their targets are, from 0 to 1."""

    def ideal_logits(self, dense: Tensor) -> Tensor:
        """What a least-squares head aims at."""
        return dense

    def class_weights(self, targets: np.ndarray, asked: str | Mapping[str, float]) -> np.ndarray | None:
        """One for each class, as `train.class_weights` asks."""
        return None

    # Decisions and scores.

    def calibrate(self, logits: np.ndarray, targets: np.ndarray, settings: Train) -> Calibration:
        """Fit on held-out rows whatever the settings leave open."""
        return UNCALIBRATED

    def given_calibration(self, settings: Train) -> Calibration:
        """What the settings say, with nothing fitted."""
        return UNCALIBRATED

    @abstractmethod
    def scores(self, logits: Any, calibration: Calibration) -> Any:
        """Calibrated probabilities, or one column of regression values. Takes an array or a tensor."""

    def shifted(self, scores: Any, offsets: Sequence[float] | np.ndarray) -> Any:
        """The scores that result if the offsets are added to the logits. Takes an array or a tensor."""
        return scores

    @abstractmethod
    def decide(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray:
        """Predictions in the form of the targets."""

    def shortfalls(self, scores: np.ndarray, calibration: Calibration) -> np.ndarray | None:
        """For each row and class: how far the class's offset must rise for the row to get it."""
        return None

    def closeness(self, scores: np.ndarray, calibration: Calibration, weights: np.ndarray) -> np.ndarray:
        """How near each row is to another prediction, times the `weights` of the classes that are in doubt."""
        raise InputError("A regression has no doubt to rank rows by. Label rows that you draw at random.")

    def confidence(self, scores: np.ndarray, decision: Any) -> Any:
        """The `score` of one row's prediction."""
        return None

    def certainty(self, scores: Any, calibration: Calibration) -> Any:
        """For each row, a number that is high where the whole prediction is likely right. Takes arrays or tensors."""
        return None

    @abstractmethod
    def output_scale(self, calibration: Calibration) -> tuple[float, float]:
        """The factor and the shift that turn logits into calibrated logits, or into a regression's values."""

    @property
    def score_unit(self) -> float:
        """1 for probabilities, and the standard deviation of a regression's targets."""
        return self.output_scale(UNCALIBRATED)[0]

    def evidence(self, scores: np.ndarray) -> np.ndarray:
        """One output's scores on a scale where the effects of words add up."""
        return scores

    @abstractmethod
    def doubts(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """From 0 to 1, how much the scores speak against each row's target. Above a half, they prefer another."""

    @abstractmethod
    def measure(self, predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Every metric but the loss."""

    @abstractmethod
    def _brier_scores(
        self, scores: np.ndarray, targets: np.ndarray, metric: str | None, calibration: Calibration
    ) -> np.ndarray:
        """One minus each row's squared error, scaled and weighted so that the mean moves as the metric does."""

    def row_losses(self, logits: np.ndarray, dense: np.ndarray) -> np.ndarray:
        import torch

        return self.losses(torch.from_numpy(logits).double(), torch.from_numpy(dense).double()).numpy()

    def judge(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        calibration: Calibration,
        metric: str | None = None,
        familiarity: np.ndarray | None = None,
    ) -> ScoredRows:
        scores = self.scores(logits.astype(float), calibration)
        losses = self.row_losses(logits / calibration.temperature, self.dense(targets))
        rows, labels = self.memberships(targets)
        np.add.at(losses, rows[labels >= self.outputs], _LOSS_OF_THE_IMPOSSIBLE / self.decisions_per_row)
        brier_scores = -losses if metric == "loss" else self._brier_scores(scores, targets, metric, calibration)
        kept = scores if self.further and self.further.needs_scores else None
        predicted, certainty = self.decide(scores, calibration), self.certainty(scores, calibration)
        return ScoredRows(predicted, losses, brier_scores, certainty, familiarity, kept)

    def score(self, outcomes: ScoredRows, targets: np.ndarray) -> dict[str, float]:
        further = {self.further.name: self.further.function(self, outcomes, targets)} if self.further else {}
        return {**further, **self.measure(outcomes.predicted, targets), "loss": float(outcomes.losses.mean())}

    def baseline(self, targets: np.ndarray) -> dict[str, float] | None:
        """The metrics of always giving these rows' commonest answer."""
        return None

    def merit(self, predicted: np.ndarray, targets: np.ndarray, metric: Metric | None) -> float:
        """Of decisions alone; higher is better. A metric of the probabilities leaves it to the default one."""
        if self.further and not self.further.needs_scores:
            outcomes = ScoredRows(predicted, unused := np.zeros(len(targets)), unused)
            return direction(self.further.name) * self.further.function(self, outcomes, targets)
        return self.measure(predicted, targets)[self.plain_metric(metric)]

    def mistakes(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Whether each prediction is wrong."""
        return predicted != targets

    def per_class(self, predicted: np.ndarray, targets: np.ndarray) -> list[dict[str, Any]]:
        return []

    def confusions(self, predicted: np.ndarray, targets: np.ndarray) -> list[dict[str, Any]]:
        """The confusion matrix's non-zero cells, largest first. With many classes the full one is huge."""
        return []
