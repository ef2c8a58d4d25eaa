"""Which predictions may stand without a person: those that are sure enough, on texts like the training data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaincinv

from cls_core.runtime.errors import InputError
from cls_core.scoring.problem import ScoredRows

# The bounds of all levels hold together with this probability, so any one of them may be picked afterwards.
CONFIDENCE = 0.9
_LEVELS = 20
# This share of the held-out rows counts as unfamiliar, which is the price of turning away what is off the topic.
_UNFAMILIAR_SHARE = 0.03


@dataclass(frozen=True)
class Level:
    """What accepting every familiar row of at least this certainty gave on the held-out rows."""

    certainty: float
    coverage: float
    precision: float
    # Clopper and Pearson's lower bound on the precision on new rows.
    bound: float


@dataclass(frozen=True)
class Rule:
    """Accepts the rows that reach both limits."""

    certainty: float
    familiarity: float

    def accepts(self, certainty: Any, familiarity: Any) -> Any:
        """Takes arrays or tensors."""
        return (certainty >= self.certainty) & (familiarity >= self.familiarity)


@dataclass(frozen=True)
class Acceptance:
    """What is kept of a model's held-out predictions. It holds no text."""

    # Near-duplicates, and the rows of one group, count as one.
    rows: int
    familiarity: float
    # From the most to the least coverage.
    levels: list[Level]

    @classmethod
    def of(cls, outcomes: ScoredRows, is_right: np.ndarray, groups: np.ndarray | None = None) -> "Acceptance | None":
        """None for a problem whose predictions have no certainty. Rows with equal `groups` count as one."""
        groups = np.arange(len(is_right)) if groups is None else groups
        if outcomes.certainty is None or outcomes.familiarity is None:
            return None
        familiarity, levels = float(np.quantile(outcomes.familiarity, _UNFAMILIAR_SHARE, method="lower")), []
        for certainty in np.unique(np.quantile(outcomes.certainty, np.arange(_LEVELS) / _LEVELS, method="lower")):
            accepted = Rule(certainty, familiarity).accepts(outcomes.certainty, outcomes.familiarity)
            _, group_of, sizes = np.unique(groups[accepted], return_inverse=True, return_counts=True)
            precision = float(is_right[accepted].sum() / max(accepted.sum(), 1))
            # The promise must hold both for new rows as they come, repeats included, and for new groups.
            right = min(precision * len(sizes), float(is_right[accepted] @ (1 / sizes[group_of])))
            bound = float(betaincinv(right, len(sizes) - right + 1, (1 - CONFIDENCE) / _LEVELS)) if right else 0.0
            levels.append(Level(float(certainty), float(accepted.mean()), precision, bound))
        return cls(len(np.unique(groups)), familiarity, levels)

    def rule(self, precision: float) -> Rule:
        """The one that accepts most among those that keep the precision."""
        if not 0 < precision < 1:
            raise InputError(f"The least precision cannot be {precision}. Give a share such as 0.95.")
        if level := next((level for level in self.levels if level.bound >= precision), None):
            return Rule(level.certainty, self.familiarity)
        best = max(self.levels, key=lambda level: level.bound)
        raise InputError(
            f"The model's {self.rows:,} held-out rows cannot support a precision of {precision:g}. They support "
            f"{np.floor(100 * best.bound) / 100:.2f}, on {best.coverage:.0%} of the rows. Ask for that, or train with "
            "more held-out rows and fewer wrong labels (see python -m cls_core.audit)."
        )
