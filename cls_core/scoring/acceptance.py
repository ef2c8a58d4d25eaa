"""Decisions that keep a promise: a least precision, by declining rows, or a least recall, by favouring a class."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import betaincinv

from cls_core.runtime.errors import InputError, listing, suggestion
from cls_core.runtime.values import as_number, is_number
from cls_core.scoring.classes import Classes
from cls_core.scoring.problem import Calibration, Problem, ScoredRows
from cls_core.scoring.spelling import label_key

# The precision's bounds hold together with this probability, so any level may be picked afterwards.
CONFIDENCE = 0.9
_LEVELS = 20
# Recall only rises with the offset, so its levels need no such allowance. This is the lower end of a 95% interval.
RECALL_CONFIDENCE = 0.975
_RECALL_LEVELS, MOST_CLASSES_FOR_RECALL = 100, 1000
# Enough for a row that only just falls short to get the class, also after rounding.
_NUDGE = 1e-4
# This share of the held-out rows counts as unfamiliar, which is the price of turning away what is off the topic.
_UNFAMILIAR_SHARE = 0.03
UNSURE, UNFAMILIAR = "unsure", "unfamiliar"

# By class, or as `CLASS=R` once or several times.
Recalls = Mapping[Any, float] | str | Iterable[str]


def _lower_bound(is_hit: np.ndarray, groups: np.ndarray, risk: float) -> float:
    """Clopper and Pearson's, on the share of hits among new rows."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # The promise must hold both for new rows as they come, repeats included, and for new groups.
    hits = min(is_hit.sum() * len(sizes) / max(len(is_hit), 1), float(is_hit @ (1 / sizes[group_of])))
    return float(betaincinv(hits, len(sizes) - hits + 1, risk)) if hits else 0.0


@dataclass(frozen=True)
class Level:
    """What accepting every familiar row of at least this certainty gave on the held-out rows."""

    certainty: float
    coverage: float
    precision: float
    bound: float


@dataclass(frozen=True)
class RecallLevel:
    """What raising one class's offset by so much gave on the held-out rows."""

    offset: float
    recall: float
    precision: float
    bound: float


def _recall_levels(shortfalls: np.ndarray, flags: np.ndarray, groups: np.ndarray) -> list[RecallLevel]:
    """The first leaves the class as it is. `flags` are 1 for its rows, and below 0 where that is unknown."""
    own, known, levels = shortfalls[flags > 0].astype(float), np.sort(shortfalls[flags >= 0]), []
    missed, own_groups = np.sort(own[own > 0])[::-1], groups[flags > 0]
    # Closest together where few are missed, since high recalls are the ones asked for.
    steps = np.geomspace(1, len(missed), _RECALL_LEVELS).round().astype(int) - 1 if len(missed) else []
    for offset in [0.0, *np.unique(missed[steps]) + _NUDGE] if len(own) else []:
        is_found, said = own <= offset, np.searchsorted(known, offset, side="right")
        bound = _lower_bound(is_found, own_groups, 1 - RECALL_CONFIDENCE)
        figures = offset, is_found.mean(), is_found.sum() / max(said, 1), bound
        levels.append(RecallLevel(*(round(float(figure), 5) for figure in figures)))
    return levels


def read_recalls(asked: Recalls, problem: Problem) -> dict[int, float]:
    """By the class's number."""
    if isinstance(asked, Mapping):
        pairs = list(asked.items())
    else:
        pairs = [text.rpartition("=")[::2] for text in ([asked] if isinstance(asked, str) else asked)]
    if not isinstance(problem, Classes):
        raise InputError("A least recall needs a model that predicts labels.")
    found, names = {}, list(map(str, problem.names))
    for name, share in pairs:
        if name == "" or not is_number(share) or not 0 < as_number(share) < 1:
            raise InputError(f"A least recall takes a class and a share below 1, such as {names[-1]}=0.9.")
        if (number := problem.positions.get(label_key(name), problem.outputs)) >= problem.outputs:
            hint = suggestion(str(name), names) or f" Choose from {listing(names)}."
            raise InputError(f"The least recall names {name!r}, and the model has no such class.{hint}")
        found[number] = as_number(share)
    if len(found) > 1 and not problem.takes_several:
        raise InputError("A row has one class here, so two least recalls would take rows from each other. Give one.")
    return found


@dataclass(frozen=True)
class Limits:
    """A row is accepted if it reaches both."""

    certainty: float
    familiarity: float

    def accepts(self, certainty: Any, familiarity: Any) -> Any:
        """Takes arrays or tensors."""
        return (certainty >= self.certainty) & (familiarity >= self.familiarity)

    def reasons(self, certainty: np.ndarray, familiarity: np.ndarray) -> np.ndarray:
        """Why each row is declined, or an empty text. A row that is both unsure and unfamiliar is the latter."""
        return np.select([familiarity < self.familiarity, certainty < self.certainty], [UNFAMILIAR, UNSURE], "")


@dataclass(frozen=True)
class Rule:
    """How probabilities become labels: by the calibration, after which any `limits` decline some rows."""

    calibration: Calibration
    limits: Limits | None = None
    # By the class's number, the least recalls that are in the calibration's offsets, and what each of them costs.
    recalls: dict[int, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Acceptance:
    """What is kept of a model's held-out predictions. It holds no text."""

    # Near-duplicates, and the rows of one group, count as one.
    rows: int
    familiarity: float
    # From the most to the least coverage.
    levels: list[Level]
    # For each class, from the least to the most recall.
    recalls: list[list[RecallLevel]] = field(default_factory=list)

    @classmethod
    def of(cls, outcomes: ScoredRows, is_right: np.ndarray, groups: np.ndarray | None = None) -> Self | None:
        """None for a problem whose predictions have no certainty. Rows with equal `groups` count as one."""
        groups = np.arange(len(is_right)) if groups is None else groups
        if outcomes.certainty is None or outcomes.familiarity is None:
            return None
        familiarity, levels = float(np.quantile(outcomes.familiarity, _UNFAMILIAR_SHARE, method="lower")), []
        for certainty in np.unique(np.quantile(outcomes.certainty, np.arange(_LEVELS) / _LEVELS, method="lower")):
            accepted = Limits(certainty, familiarity).accepts(outcomes.certainty, outcomes.familiarity)
            precision = float(is_right[accepted].sum() / max(accepted.sum(), 1))
            bound = _lower_bound(is_right[accepted], groups[accepted], (1 - CONFIDENCE) / _LEVELS)
            levels.append(Level(float(certainty), float(accepted.mean()), precision, bound))
        return cls(len(np.unique(groups)), familiarity, levels)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        recalls = [[RecallLevel(**level) for level in levels] for levels in stored.get("recalls", [])]
        return cls(stored["rows"], stored["familiarity"], [Level(**level) for level in stored["levels"]], recalls)

    def with_recalls(self, shortfalls: np.ndarray, dense: np.ndarray, groups: np.ndarray) -> Self:
        return replace(self, recalls=[_recall_levels(*one, groups) for one in zip(shortfalls.T, dense.T, strict=True)])

    def limits(self, precision: float) -> Limits:
        """Those that accept most among those that keep the precision."""
        if not 0 < precision < 1:
            raise InputError(f"The least precision cannot be {precision}. Give a share such as 0.95.")
        if level := next((level for level in self.levels if level.bound >= precision), None):
            return Limits(level.certainty, self.familiarity)
        best = max(self.levels, key=lambda level: level.bound)
        raise InputError(
            f"The model's {self.rows:,} held-out rows cannot support a precision of {precision:g}. They support "
            f"{np.floor(100 * best.bound) / 100:.2f}, on {best.coverage:.0%} of the rows. Ask for that, or train with "
            "more held-out rows and fewer wrong labels (see clstune audit)."
        )

    def _recall_level(self, number: int, recall: float, name: object) -> RecallLevel:
        if not self.recalls:
            raise InputError(
                "The model has no record of its recall on held-out rows. Train it again with this release, and with at "
                f"most {MOST_CLASSES_FOR_RECALL:,} classes."
            )
        if level := next((level for level in self.recalls[number] if level.bound >= recall), None):
            return level
        best = max((level.bound for level in self.recalls[number]), default=0)
        raise InputError(
            f"The held-out rows of {name!r} cannot support a recall of {recall:g}, which takes "
            f"{np.ceil(np.log(1 - RECALL_CONFIDENCE) / np.log(recall)):.0f} of them. They support "
            f"{np.floor(100 * best) / 100:.2f}. Ask for that, or train with more rows of the class."
        )

    def rule(self, problem: Problem, own: Calibration, min_precision: float | None, min_recall: Recalls | None) -> Rule:
        """`own` is the calibration under which the held-out rows were predicted."""
        if not min_recall:
            return Rule(own, None if min_precision is None else self.limits(min_precision))
        if min_precision is not None:
            raise InputError("Rows that a least precision declines would break a least recall. Give one of the two.")
        recalls, offsets, notes = read_recalls(min_recall, problem), own.offsets.copy() or [0.0] * problem.outputs, []
        for number, recall in recalls.items():
            level, usual = self._recall_level(number, recall, name := problem.names[number]), self.recalls[number][0]
            offsets[number] += level.offset
            notes.append(
                f"For a recall of at least {recall:g}, {name!r} has a precision of {level.precision:.3f} on held-out "
                f"rows, at a recall of {level.recall:.3f}. As trained, it has {usual.precision:.3f} at "
                f"{usual.recall:.3f}."
            )
        return Rule(replace(own, offsets=offsets), None, recalls, notes)
