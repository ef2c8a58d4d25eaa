"""How far a score, or the difference between two models' scores, could be off."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import Outcomes, Problem

_RESAMPLES = 200
# Beyond this many different rows, only those with the largest losses are left out in turn.
_MOST_ROWS_LEFT_OUT = 1500
# Where the metric reads probabilities, no two rows are alike and each score takes far longer.
_MOST_RANKED_ROWS_LEFT_OUT = 100

# From some rows' outcomes and targets to a score of which more is better.
Scorer = Callable[[Outcomes, np.ndarray], float]


def metric_scorer(problem: Problem, metric: str) -> Scorer:
    return lambda outcomes, targets: direction(metric) * problem.score(outcomes, targets)[metric]


def smooth_scorer(outcomes: Outcomes, _targets: np.ndarray) -> float:
    return float(outcomes.credits.mean())


def _resampled_variance(statistic: Callable[[np.ndarray], float], rows: np.ndarray) -> float:
    random = np.random.default_rng(0)
    return float(np.nanvar([statistic(random.choice(rows, len(rows))) for _ in range(_RESAMPLES)], ddof=1))


def standard_error(outcomes: Outcomes, targets: np.ndarray, scorer: Scorer) -> float:
    """Of one model's score, had other rows been drawn."""
    return _resampled_variance(lambda rows: scorer(outcomes.take(rows), targets[rows]), np.arange(len(targets))) ** 0.5


@dataclass(frozen=True)
class Difference:
    """One model's score less another's, over runs that are paired by seed and scored on the same rows."""

    ours: Sequence[Outcomes]
    theirs: Sequence[Outcomes]
    targets: np.ndarray
    scorer: Scorer

    def _by_seed(self, rows: np.ndarray) -> np.ndarray:
        scores = [
            [self.scorer(run.take(rows), self.targets[rows]) for run in runs] for runs in (self.ours, self.theirs)
        ]
        return np.subtract(scores[0], scores[1])

    @cached_property
    def _observed(self) -> np.ndarray:
        return self._by_seed(np.arange(len(self.targets)))

    @property
    def value(self) -> float:
        return float(self._observed.mean())

    @cached_property
    def _variances(self) -> tuple[float, float]:
        """From the seeds, and from the draw of the rows."""
        seeds = len(self._observed)
        from_rows = _resampled_variance(lambda rows: self._by_seed(rows).mean(), np.arange(len(self.targets)))
        return float(self._observed.var(ddof=1)) / seeds if seeds > 1 else 0.0, from_rows

    @property
    def error(self) -> float:
        return sum(self._variances) ** 0.5

    def interval(self, contenders: int = 1) -> tuple[float, float]:
        """At 95%, and wider where these same rows picked ours out of several `contenders` (Bonferroni).

        Few seeds estimate their variance poorly, which the degrees of freedom (Welch-Satterthwaite) allow for.
        """
        if not self.error:
            return self.value, self.value
        counts = (len(self._observed), len(self.targets))
        freedom = self.error**4 / sum(v**2 / max(n - 1, 1) for v, n in zip(self._variances, counts, strict=True))
        margin = float(stdtrit(freedom, 1 - 0.025 / max(contenders, 1))) * self.error
        return self.value - margin, self.value + margin

    @cached_property
    def without_best_row(self) -> "Difference":
        """Without the one row that favours ours most."""
        runs, everyone = [*self.ours, *self.theirs], np.arange(len(self.targets))
        # Rows with the same target and predictions have the same effect, unless the score is the loss.
        patterns = np.column_stack([self.targets, *(run.predicted for run in runs)])
        rows = np.unique(patterns, axis=0, return_index=True)[1]
        rows, most = (rows, _MOST_ROWS_LEFT_OUT) if runs[0].scores is None else (everyone, _MOST_RANKED_ROWS_LEFT_OUT)
        rows = rows[np.argsort(-np.max([run.losses[rows] for run in runs], axis=0))[:most]]
        by_loss = np.argmax(sum(run.losses for run in self.theirs) - sum(run.losses for run in self.ours))
        best = min([*rows, by_loss], key=lambda row: self._by_seed(np.delete(everyone, row)).mean())
        rest = np.delete(everyone, best)
        ours, theirs = ([run.take(rest) for run in side] for side in (self.ours, self.theirs))
        return replace(self, ours=ours, theirs=theirs, targets=self.targets[rest])

    def is_gain(self, contenders: int = 1) -> bool:
        """Whether the interval lies above zero, and still does without any one row."""
        is_above = len(self.targets) > 1 and self.interval(contenders)[0] > 0
        return is_above and self.without_best_row.interval(contenders)[0] > 0
