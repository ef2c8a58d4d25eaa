"""Compares two models on the same labelled rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cls_core.data.dataset import Split
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.errors import InputError
from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import Problem, ScoredRows
from cls_core.scoring.uncertainty import Difference, metric_scorer

_SMALLEST_MOVE = 0.005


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
    notes: list[str]


def _spelt(model: Predictor, split: Split, problem: Problem) -> tuple[list[Any], list[Any]]:
    """The true and the predicted labels by name, since two models need not number them alike."""
    return list(map(problem.spell, split.targets)), list(map(problem.spell, model.outcomes(split).predicted))


def compare(model: Predictor, other: Predictor, path: str, **reading: Any) -> Comparison:
    """`reading` holds the options of `Predictor.evaluate` that say how the file is read."""
    if model.problem.kind != other.problem.kind:
        raise InputError(f"One model is {model.problem.kind} and the other {other.problem.kind}. Give two of a kind.")
    (split, our_problem, _), (their_split, their_problem, _) = (
        m.read_labelled(path, **reading) for m in (model, other)
    )
    different = InputError(
        f"The two models read other rows or labels from {path}. Give --text-column and --label-column."
    )
    if len(split) != len(their_split):
        raise different
    rows, notes = model.unseen(split, path, other)
    true, ours = _spelt(model, split.take(rows), our_problem)
    also_true, theirs = _spelt(other, their_split.take(rows), their_problem)
    problem = type(model.problem).learn([*true, *ours, *theirs], path, str)
    targets = problem.encode(true, str)
    if not np.array_equal(targets, problem.meeting(also_true).encode(also_true, str)):
        raise different
    # Losses are not comparable between models with different labels.
    metric, unused = problem.plain_metric(model.config.train.metric), np.zeros(len(true))
    sides = [ScoredRows(problem.encode(said, str), unused, unused) for said in (ours, theirs)]
    difference = Difference(sides[:1], sides[1:], targets, metric_scorer(problem, metric), split.groups[rows])
    gain = difference.judged()
    moves = [
        {"label": now["label"], "f1": now["f1"], "other_f1": before["f1"], "support": now["support"]}
        for now, before in zip(*(problem.per_class(side.predicted, targets) for side in sides), strict=True)
        if abs(now["f1"] - before["f1"]) >= _SMALLEST_MOVE
    ]
    score, other_score = (direction(metric) * difference.scorer(side, targets) for side in sides)
    verdict = {"gain": "better", "loss": "worse"}.get(gain.verdict, "tie")
    moves.sort(key=lambda move: -abs(move["f1"] - move["other_f1"]))
    return Comparison(metric, score, other_score, gain.value, gain.interval, verdict, moves, len(rows), notes)
