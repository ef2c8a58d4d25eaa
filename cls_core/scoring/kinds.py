"""The kinds of problem by name, and a problem's stored form."""

from dataclasses import fields
from typing import Any

from cls_core.scoring.multi_label import MultiLabel
from cls_core.scoring.problem import Problem
from cls_core.scoring.regression import Regression
from cls_core.scoring.single_label import SingleLabel

PROBLEMS: dict[str, type[Problem]] = {kind.kind: kind for kind in (SingleLabel, MultiLabel, Regression)}
# These belong to the files that were scored and to the config, and not to the model.
_NOT_STORED = ("unseen", "further")


def _stored_fields(kind: type[Problem]) -> list[str]:
    return [field.name for field in fields(kind) if field.name not in _NOT_STORED]


def problem_to_json(problem: Problem) -> dict[str, Any]:
    stored = {"problem": problem.kind, **{name: getattr(problem, name) for name in _stored_fields(type(problem))}}
    if "positions" in stored:
        stored["positions"] = {key: place for key, place in stored["positions"].items() if place < problem.outputs}
    return stored


def problem_from_json(stored: dict[str, Any]) -> Problem:
    """Raises KeyError where a field is missing: a default in its place would change the predictions."""
    kind = PROBLEMS[stored["problem"]]
    return kind(**{name: stored[name] for name in _stored_fields(kind)})
