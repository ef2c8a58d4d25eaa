"""The kinds of problem by name, and a problem's stored form."""

from dataclasses import asdict, fields
from typing import Any

from cls_core.scoring.multi_label import MultiLabel
from cls_core.scoring.problem import Problem
from cls_core.scoring.regression import Regression
from cls_core.scoring.single_label import SingleLabel

PROBLEMS: dict[str, type[Problem]] = {kind.kind: kind for kind in (SingleLabel, MultiLabel, Regression)}


def problem_to_json(problem: Problem) -> dict[str, Any]:
    """Without the unseen labels, which belong to the files that were scored and not to the model."""
    stored = {"problem": problem.kind, **asdict(problem)}
    if stored.pop("unseen", None):
        stored["positions"] = {key: place for key, place in stored["positions"].items() if place < problem.outputs}
    return stored


def problem_from_json(stored: dict[str, Any]) -> Problem:
    """Raises KeyError where a field is missing: a default in its place would change the predictions."""
    kind = PROBLEMS[stored["problem"]]
    return kind(**{field.name: stored[field.name] for field in fields(kind) if field.name != "unseen"})
