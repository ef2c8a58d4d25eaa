"""The metrics that are computed only when `train.metric` names them: three of ours, and the user's own."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cls_core.config.own_metric import find_function, is_own
from cls_core.runtime.errors import InputError, first_line
from cls_core.runtime.files import digest
from cls_core.scoring.classes import Classes
from cls_core.scoring.metrics import ratio
from cls_core.scoring.problem import FurtherMetric, Problem, ScoredRows
from cls_core.scoring.single_label import SingleLabel

_OF_A_CLASS = ("precision", "recall", "f1")


def _weighted_f1(problem: Problem, outcomes: ScoredRows, targets: np.ndarray) -> float:
    assert isinstance(problem, Classes)
    counts = problem.counts(outcomes.predicted, targets)
    return float(ratio(counts.f1 @ counts.true, counts.true.sum()))


def _ranking(name: str, problem: Problem, outcomes: ScoredRows, targets: np.ndarray) -> float:
    """The mean over the labels that some of the rows have and some lack. Of two classes, the positive one's."""
    from sklearn import metrics

    assert outcomes.scores is not None
    true = problem.dense(targets)
    positive = problem.positive if isinstance(problem, SingleLabel) else None
    labels = range(problem.outputs) if positive is None else [positive]
    function = getattr(metrics, f"{name}_score")
    known = ((true[rows, label], outcomes.scores[rows, label]) for label in labels for rows in [true[:, label] >= 0])
    found = [function(flags, scores) for flags, scores in known if len(set(flags)) > 1]
    return float(np.mean(found or [0.5]))


def _own(name: str, function: Callable[..., Any], problem: Problem, outcomes: ScoredRows, targets: np.ndarray) -> float:
    options = {}
    if outcomes.scores is not None:
        import pandas as pd

        options["probabilities"] = pd.DataFrame(outcomes.scores, columns=problem.names)
    said = problem.where_known(outcomes.predicted, targets)
    true, predicted = ([problem.spell(row) for row in rows] for rows in (targets, said))
    try:
        return float(function(true, predicted, **options))
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"train.metric: {name} failed ({type(error).__name__}: {first_line(error)}). It should take the lists of "
            "true and of predicted labels, and return one number."
        ) from error


def _version(function: Any) -> str:
    """Changes when the function's own lines do, as when a notebook's cell is edited."""
    try:
        return digest(inspect.getsource(getattr(function, "func", function)))
    except (OSError, TypeError):
        return ""


def _further_metric(problem: Problem, name: str) -> FurtherMetric | None:
    if name == "weighted_f1":
        return FurtherMetric(name, _weighted_f1)
    if name in problem.further_metrics:
        return FurtherMetric(name, partial(_ranking, name), needs_scores=True)
    if not is_own(name):
        return None
    function = find_function(name)
    needs_scores = callable(function) and "probabilities" in inspect.signature(function).parameters
    if needs_scores and not problem.names:
        raise InputError(
            f"train.metric: {name} asks for probabilities, and a regression has none. Remove that argument."
        )
    return FurtherMetric(name, partial(_own, name, function), needs_scores, _version(function))


def scored_by(problem: Problem, metric: str | None) -> Problem:
    """The problem, with this metric among its scores. For a user's own, this runs the user's code."""
    return replace(problem, further=_further_metric(problem, problem.choose_metric(metric)))


def _of_class(name: str, focus: int | None, problem: Problem, outcomes: ScoredRows, targets: np.ndarray) -> float:
    rows = problem.per_class(outcomes.predicted, targets)
    counted = [row for row in rows if row["support"]] if focus is None else [rows[focus]]
    return float(np.mean([row[name] for row in counted or rows]))


def evaluated_by(problem: Problem, metric: str, focus: int | None) -> Problem:
    """As `scored_by`, with three scores that no training should aim at: of the class in `focus`, or their mean."""
    if metric in _OF_A_CLASS and problem.names:
        return replace(problem, further=FurtherMetric(metric, partial(_of_class, metric, focus)))
    fitting = (*problem.metrics, *problem.further_metrics, *(_OF_A_CLASS if problem.names else ()))
    if metric not in fitting and not is_own(metric):
        raise InputError(f"There is no metric {metric!r} here. Give module:function, or one of {', '.join(fitting)}.")
    return scored_by(problem, metric)
