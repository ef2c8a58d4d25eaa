"""Stops weak trials, comparing them at equal fractions of their training."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cls_core.metrics import direction
from cls_core.training.record import Evaluation

# Stages are tenths of a trial's own schedule, so trials of different lengths line up.
_STAGES = 10
# The best score so far, by stage.
Curve = dict[int, float]


@dataclass(frozen=True)
class _Rule:
    # A trial is judged at its first evaluation from each of these stages on.
    rungs: tuple[int, ...]
    kept_share: float
    fewest_rivals: int


_RULES = {"halving": _Rule((2, 6), 1 / 3, 2), "median": _Rule((4, 7), 1 / 2, 3), "none": _Rule((), 1, 0)}


def _stage(evaluation: Evaluation) -> int:
    return evaluation.step * _STAGES // evaluation.total_steps


def progress_curve(history: Sequence[Evaluation], metric: str, complete: bool = False) -> Curve:
    """A `complete` trial that stopped early, by patience, keeps its score to the end."""
    if not history:
        return {}
    best = max if direction(metric) > 0 else min
    return {
        stage: best(evaluation.metrics[metric] for evaluation in history if _stage(evaluation) <= stage)
        for stage in range(_stage(history[0]), (_STAGES if complete else _stage(history[-1])) + 1)
    }


def should_prune(pruner: str, history: Sequence[Evaluation], metric: str, rivals: Iterable[Curve]) -> bool:
    """Asynchronous successive halving over the stored curves, so a restart forgets nothing.

    Optuna's pruners do not fit: one ignores pruned and running rivals, and the other compares a trial that
    passes a rung late with those that passed it early.
    """
    rule, stage = _RULES[pruner], _stage(history[-1])
    previous = _stage(history[-2]) if len(history) > 1 and not history[-2].in_warmup else 0
    if history[-1].in_warmup or not any(previous < rung <= stage for rung in rule.rungs):
        return False
    sign = direction(metric)
    scores = [sign * curve[stage] for curve in rivals if stage in curve]
    if len(scores) < rule.fewest_rivals:
        return False
    return sign * progress_curve(history, metric)[stage] < float(np.quantile(scores, 1 - rule.kept_share))
