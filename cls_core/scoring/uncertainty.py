"""How far a score, or the difference between two models' scores, could be off."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import Problem, ScoredRows

_RESAMPLES = 200
# Beyond this many different rows, only those with the largest losses are left out in turn.
_MOST_ROWS_LEFT_OUT = 1500
# Where the metric reads probabilities, no two rows are alike and each score takes far longer.
_MOST_RANKED_ROWS_LEFT_OUT = 100

# From some rows' outcomes and targets to a score of which more is better.
Scorer = Callable[[ScoredRows, np.ndarray], float]


def metric_scorer(problem: Problem, metric: str) -> Scorer:
    return lambda outcomes, targets: direction(metric) * problem.score(outcomes, targets)[metric]


def smooth_scorer(outcomes: ScoredRows, _targets: np.ndarray) -> float:
    return float(outcomes.brier_scores.mean())


def _resampled_variance(statistic: Callable[[np.ndarray], float], groups: np.ndarray) -> float:
    """Whole groups are drawn, since the repeats of a text, or one customer's rows, are no further evidence."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    random, rows, count = np.random.default_rng(0), np.arange(len(groups)), len(sizes)
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    variance = np.nanvar([statistic(rows.repeat(times[group_of])) for times in draws], ddof=1)
    return float(variance) * count / max(count - 1, 1)


def standard_error(outcomes: ScoredRows, targets: np.ndarray, groups: np.ndarray, scorer: Scorer) -> float:
    """Of one model's score, had other rows been drawn."""
    return _resampled_variance(lambda rows: scorer(outcomes.take(rows), targets[rows]), groups) ** 0.5


@dataclass(frozen=True)
class Difference:
    """One model's score less another's, over runs that are paired by seed and scored on the same rows."""

    ours: Sequence[ScoredRows]
    theirs: Sequence[ScoredRows]
    targets: np.ndarray
    scorer: Scorer
    # Rows with equal numbers count as one. Left out, every row stands alone.
    groups: np.ndarray | None = None

    @cached_property
    def _groups(self) -> np.ndarray:
        """Numbered from 0, without gaps."""
        return np.arange(len(self.targets)) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    @property
    def group_count(self) -> int:
        return int(self._groups.max()) + 1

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
        from_rows = _resampled_variance(lambda rows: self._by_seed(rows).mean(), self._groups)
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
        counts = (len(self._observed), self.group_count)
        freedom = self.error**4 / sum(v**2 / max(n - 1, 1) for v, n in zip(self._variances, counts, strict=True))
        margin = float(stdtrit(freedom, 1 - 0.025 / max(contenders, 1))) * self.error
        return self.value - margin, self.value + margin

    @cached_property
    def without_best_row(self) -> "Difference":
        """Without the one row that favours ours most, and the rest of its group."""
        runs, groups = [*self.ours, *self.theirs], self._groups
        # Rows with the same target and predictions have the same effect, unless the score is the loss.
        largest_first = np.argsort(-np.bincount(groups)[groups], kind="stable")
        patterns = np.column_stack([self.targets, *(run.predicted for run in runs)])[largest_first]
        rows, most = largest_first[np.unique(patterns, axis=0, return_index=True)[1]], _MOST_ROWS_LEFT_OUT
        if runs[0].scores is not None:
            rows, most = largest_first, _MOST_RANKED_ROWS_LEFT_OUT
        rows = rows[np.argsort(-np.max([run.losses[rows] for run in runs], axis=0))[:most]]
        saved_loss = np.bincount(groups, sum(run.losses for run in self.theirs) - sum(run.losses for run in self.ours))
        rests = (np.flatnonzero(groups != group) for group in np.union1d(groups[rows], saved_loss.argmax()))
        rest = min(rests, key=lambda kept: self._by_seed(kept).mean())
        ours, theirs = ([run.take(rest) for run in side] for side in (self.ours, self.theirs))
        return replace(self, ours=ours, theirs=theirs, targets=self.targets[rest], groups=groups[rest])

    def judged(self, contenders: int = 1) -> "Gain":
        """`contenders` is as in `interval`."""
        if self.group_count < 2:
            return Gain(self.value)
        interval = self.interval(contenders)
        if interval[0] <= 0:
            return Gain(self.value, interval)
        rest = self.without_best_row
        return Gain(self.value, interval, rest.value, rest.group_count > 1 and rest.interval(contenders)[0] > 0)


@dataclass(frozen=True)
class Gain:
    """One model's advantage over another, in the direction in which more is better."""

    value: float
    interval: tuple[float, float] | None = None
    # The least gain that remains when any one row is left out, and whether its interval still lies above zero.
    without_one_row: float | None = None
    is_robust: bool = True

    @property
    def verdict(self) -> Literal["gain", "tie", "loss", "unconfirmed"]:
        if self.interval is None:
            return "unconfirmed"
        low, high = self.interval
        return "gain" if low > 0 and self.is_robust else "loss" if high < 0 else "tie"
