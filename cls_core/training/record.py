"""The plain records of an evaluation, a screened variant and a learning curve, and the rules that read them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cls_core.config.schema import RunConfig
from cls_core.scoring.metrics import direction

# As a share of its exponent, how far a power law is off one doubling later, or for a tuned model.
_DOUBT_IN_THE_LAW = 0.3
# Curves flatten, so the next doubling gets this share of the exponent so far.
_KEPT_PACE = 0.85


@dataclass(frozen=True)
class Evaluation:
    """The state of a training after some step."""

    step: int
    total_steps: int
    epoch: float
    # Mean since the previous evaluation.
    train_loss: float
    # On dev, and empty where there is none.
    metrics: dict[str, float]
    in_warmup: bool
    # One minus the scaled Brier score on dev: higher is better, and it moves with every probability.
    smooth: float | None = None

    @property
    def progress(self) -> float:
        return self.step / self.total_steps


@dataclass(frozen=True)
class Variant:
    """One way to use a frozen encoder, with its leave-one-out scores."""

    settings: dict[str, Any]
    metrics: dict[str, float]
    smooth: float
    # Of the encoder's pass at this length, on the threads that the screen had.
    seconds_per_text: float


def error_of(metric: str, score: float) -> float:
    """A loss as it is, and a score of at most 1 as its odds against, which also suit a score near 0."""
    bounded = min(max(score, 0.001), 0.999)
    return (1 - bounded) / bounded if direction(metric) > 0 else max(score, 1e-12)


@dataclass(frozen=True)
class LearningCurve:
    """Scores by the number of training rows. The error falls as the rows to the power of minus `exponent`."""

    metric: str
    rows: list[int]
    scores: list[float]
    exponent: float
    exponent_error: float

    def forecast(self, score: float) -> tuple[float, float, float]:
        """What twice the rows would likely make of a model's score, and the two ends of a range for that."""
        margin = 1.96 * math.hypot(self.exponent_error, _DOUBT_IN_THE_LAW * self.exponent)
        errors = (
            error_of(self.metric, score) * 2 ** -max(_KEPT_PACE * self.exponent + shift, 0)
            for shift in (0, -margin, margin)
        )
        likely, *ends = (1 / (1 + error) if direction(self.metric) > 0 else error for error in errors)
        return likely, min(ends), max(ends)


# Higher is better, compared in order.
Merit = tuple[float, float]


@dataclass(frozen=True)
class Goal:
    """What makes one evaluation better than another."""

    metric: str
    smooth: bool = False
    # A kernel head, or rows that join late, come with the last step, so no earlier weights can be kept.
    keeps_last: bool = False

    @classmethod
    def of(cls, config: RunConfig, metric: str) -> "Goal":
        joins_late = config.data.fold_dev and config.data.fold_dev_after is not None
        return cls(metric, config.train.ranks_by_smooth, config.has_kernel_head or joins_late)

    def merit(self, evaluation: Evaluation) -> Merit:
        """Accuracy ties often on a small dev set; the lower loss settles it."""
        if self.smooth and evaluation.smooth is not None:
            return evaluation.smooth, -evaluation.metrics["loss"]
        return direction(self.metric) * evaluation.metrics[self.metric], -evaluation.metrics["loss"]

    def best(self, history: Sequence[Evaluation]) -> Evaluation:
        """The evaluation that stands for a run: the last with scores, unless all have them and any may be kept."""
        scored = [evaluation for evaluation in history if evaluation.metrics]
        is_open = not self.keeps_last and len(scored) == len(history)
        return max(history, key=self.merit) if is_open else (scored or history)[-1]

    def is_out_of_patience(self, history: Sequence[Evaluation], patience: int | None) -> bool:
        """Evaluations during warm-up do not count against a run: its rate has not arrived yet."""
        if patience is None or not history:
            return False
        scores = [self.merit(evaluation)[0] for evaluation in history]
        since_best = history[scores.index(max(scores)) + 1 :]
        return sum(not evaluation.in_warmup for evaluation in since_best) >= patience
