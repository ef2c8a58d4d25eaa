"""A summary of a model's predictions on some rows, and whether two such summaries differ by more than chance."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cls_core.scoring.problem import Problem, ScoredRows

_PERCENTILES = np.arange(101)
# The chance of a false alarm that each of the three signals is allowed.
_RISK = 0.005
# The held-out rows may be another run's, such as a fold's. So a share must also grow by this factor and this much.
_TOLERATED_FACTOR, _TOLERATED_RISE = 1.15, 0.01
# The percentiles of the held-out rows below which rows are counted. The lowest finds a few texts that are far off, and
# the highest a new topic close to the old ones.
UNFAMILIAR_BELOW, UNSURE_BELOW = (3, 0, 15), (25,)


@dataclass(frozen=True)
class Profile:
    """Of a model's held-out rows. It holds no text."""

    # Near-duplicates, and the rows of one group, count as one.
    rows: int
    accuracy: float
    mean_certainty: float
    # For each class, the share of the rows that have it, and of those that it was predicted for.
    true_shares: list[float]
    predicted_shares: list[float]
    # Percentiles, from 0 to 100.
    certainty: list[float]
    familiarity: list[float]

    @classmethod
    def of(cls, outcomes: ScoredRows, targets: np.ndarray, groups: np.ndarray, problem: Problem) -> Self:
        assert outcomes.certainty is not None and outcomes.familiarity is not None
        return cls(
            len(np.unique(groups)),
            float(np.mean(~problem.mistakes(outcomes.predicted, targets))),
            float(outcomes.certainty.mean()),
            *((problem.support(rows) / len(targets)).tolist() for rows in (targets, outcomes.predicted)),
            *(np.percentile(values, _PERCENTILES).tolist() for values in (outcomes.certainty, outcomes.familiarity)),
        )

    def has_risen(self, usual: np.ndarray, found: np.ndarray, rows: int, tests: int) -> np.ndarray:
        """Whether shares that were `found` among so many new rows are above the `usual` ones of the held-out rows.

        Both are samples, so a count follows the beta-binomial distribution. `tests` share the risk of a false alarm.
        """
        from scipy.stats import betabinom

        tolerated = np.minimum(usual + np.minimum(usual, 1 - usual) * (_TOLERATED_FACTOR - 1) + _TOLERATED_RISE, 1)
        # Beyond this many rows the held-out ones set the uncertainty, and the sum would only take longer.
        rows = min(rows, 10 * self.rows, 10_000)
        chances = betabinom.sf(
            np.round(found * rows) - 1, rows, tolerated * self.rows + 0.5, (1 - tolerated) * self.rows + 0.5
        )
        return chances < _RISK / tests
