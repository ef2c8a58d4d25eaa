"""Compares two models on the same labelled rows."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from cls_core.data.dataset import Split
from cls_core.runtime.errors import InputError
from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import Problem, ScoredRows
from cls_core.scoring.uncertainty import Difference, metric_scorer

_SMALLEST_MOVE = 0.005
DIFFERENT_ROWS = "The two models read other rows or labels from the file. Give --text-column and --label-column."


@dataclass(frozen=True)
class Comparison:
    """A model's score less another's, in the direction in which more is better."""

    metric: str
    score: float
    other_score: float
    gain: float
    # None where all rows are of one group.
    interval: tuple[float, float] | None
    # Whether it is `better`, `worse` or a `tie`.
    verdict: str
    # The classes whose F1 differs, the largest difference first.
    moved: list[dict[str, Any]]
    # How many rows were compared, and what was left out.
    rows: int
    notes: list[str] = field(default_factory=list)

    def describe(self) -> str:
        interval = (
            "95% interval {:+.4f} to {:+.4f}".format(*self.interval) if self.interval else "all rows are one group"
        )
        return (
            f"{self.metric} {self.score:.4f} and {self.other_score:.4f}. The gain is {self.gain:+.4f} ({interval}): "
            f"{'a tie' if self.verdict == 'tie' else self.verdict}."
        )


@dataclass(frozen=True)
class Answers:
    """The true and the predicted labels by name, since two models need not number them alike."""

    kind: type[Problem]
    true: list[Any]
    predicted: list[Any]
    groups: np.ndarray

    @classmethod
    def of(cls, split: Split, problem: Problem, outcomes: ScoredRows) -> Self:
        true, predicted = (list(map(problem.spell, rows)) for rows in (split.targets, outcomes.predicted))
        return cls(type(problem), true, predicted, split.groups)

    def take(self, rows: np.ndarray) -> "Answers":
        return Answers(self.kind, [self.true[r] for r in rows], [self.predicted[r] for r in rows], self.groups[rows])


def compare(ours: Answers, theirs: Answers, metric: str) -> Comparison:
    """By a metric of the labels alone: losses are not comparable between models with different labels."""
    if ours.kind is not theirs.kind:
        raise InputError(f"One model is {ours.kind.kind} and the other {theirs.kind.kind}. Give two of a kind.")
    problem = ours.kind.learn([*ours.true, *ours.predicted, *theirs.predicted], "The file", str)
    targets, unused = problem.encode(ours.true, str), np.zeros(len(ours.true))
    if not np.array_equal(targets, problem.meeting(theirs.true).encode(theirs.true, str)):
        raise InputError(DIFFERENT_ROWS)
    sides = [ScoredRows(problem.encode(side.predicted, str), unused, unused) for side in (ours, theirs)]
    difference = Difference(sides[:1], sides[1:], targets, metric_scorer(problem, metric), ours.groups)
    gain = difference.judged()
    moves = [
        {"label": now["label"], "f1": now["f1"], "other_f1": before["f1"], "support": now["support"]}
        for now, before in zip(*(problem.per_class(side.predicted, targets) for side in sides), strict=True)
        if abs(now["f1"] - before["f1"]) >= _SMALLEST_MOVE
    ]
    score, other_score = (direction(metric) * difference.scorer(side, targets) for side in sides)
    verdict = {"gain": "better", "loss": "worse"}.get(gain.verdict, "tie")
    moves.sort(key=lambda move: -abs(move["f1"] - move["other_f1"]))
    return Comparison(metric, score, other_score, gain.value, gain.interval, verdict, moves, len(targets))
