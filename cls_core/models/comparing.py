"""Compares two models on the same labelled rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cls_core.data.dataset import Split
from cls_core.models.predictor import Predictor
from cls_core.runtime.errors import InputError
from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import Outcomes, Problem
from cls_core.scoring.uncertainty import Difference, metric_scorer

_SMALLEST_MOVE = 0.005


@dataclass(frozen=True)
class Comparison:
    """A model's score less another's, in the direction in which more is better."""

    metric: str
    score: float
    other_score: float
    gain: float
    interval: tuple[float, float]
    # Whether it is `better`, `worse` or a `tie`.
    verdict: str
    # The classes whose F1 differs, the largest difference first.
    moved: list[dict[str, Any]]


def _spelt(model: Predictor, split: Split, problem: Problem) -> tuple[list[Any], list[Any]]:
    """The true and the predicted labels by name, since two models need not number them alike."""
    return list(map(problem.spell, split.targets)), list(map(problem.spell, model.outcomes(split).predicted))


def compare(model: Predictor, other: Predictor, path: str, **reading: Any) -> Comparison:
    """`reading` holds the options of `Predictor.evaluate` that say how the file is read."""
    if model.problem.kind != other.problem.kind:
        raise InputError(f"One model is {model.problem.kind} and the other {other.problem.kind}. Give two of a kind.")
    (true, ours), (also_true, theirs) = (_spelt(m, *m.read_labelled(path, **reading)[:2]) for m in (model, other))
    problem = type(model.problem).learn([*true, *ours, *theirs], path, str)
    targets = problem.encode(true, str)
    if len(true) != len(also_true) or not np.array_equal(targets, problem.meeting(also_true).encode(also_true, str)):
        raise InputError(
            f"The two models read other rows or labels from {path}. Give --text-column and --label-column."
        )
    # Losses are not comparable between models with different labels.
    metric, unused = problem.plain_metric(model.config.train.metric), np.zeros(len(true))
    sides = [Outcomes(problem.encode(said, str), unused, unused) for said in (ours, theirs)]
    difference = Difference(sides[:1], sides[1:], targets, metric_scorer(problem, metric))
    low, high = difference.interval()
    moves = [
        {"label": now["label"], "f1": now["f1"], "other_f1": before["f1"], "support": now["support"]}
        for now, before in zip(*(problem.per_class(side.predicted, targets) for side in sides), strict=True)
        if abs(now["f1"] - before["f1"]) >= _SMALLEST_MOVE
    ]
    score, other_score = (direction(metric) * difference.scorer(side, targets) for side in sides)
    verdict = "better" if difference.is_gain() else "worse" if high < 0 else "tie"
    moves.sort(key=lambda move: -abs(move["f1"] - move["other_f1"]))
    return Comparison(metric, score, other_score, difference.value, (low, high), verdict, moves)
