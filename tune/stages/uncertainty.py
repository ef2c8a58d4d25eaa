"""How far a dev score, or a difference of two, could be off."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import stdtrit

from cls_core.scoring.metrics import Outcomes, direction, score
from cls_core.scoring.problem import Labels

_RESAMPLES = 200


def _resampled_variance(statistic: Callable[[np.ndarray], float], rows: int) -> float:
    random = np.random.default_rng(0)
    return float(np.var([statistic(random.integers(rows, size=rows)) for _ in range(_RESAMPLES)], ddof=1))


def standard_error(outcomes: Outcomes, targets: np.ndarray, labels: Labels, metric: str) -> float:
    """Of one model's score, had other dev rows been drawn."""
    return (
        _resampled_variance(lambda rows: score(outcomes.take(rows), targets[rows], labels)[metric], len(targets)) ** 0.5
    )


def gain_interval(
    winner: Sequence[Outcomes], base: Sequence[Outcomes], targets: np.ndarray, labels: Labels, metric: str
) -> tuple[float, float, float]:
    """The mean gain over runs paired by seed, and its 95% interval.

    The variance between seeds is added to that from resampling the dev rows. Few seeds estimate theirs
    poorly, which the degrees of freedom (Welch-Satterthwaite) allow for.
    """

    def gains(rows: np.ndarray) -> np.ndarray:
        scores = [[score(run.take(rows), targets[rows], labels)[metric] for run in runs] for runs in (winner, base)]
        return direction(metric) * (np.array(scores[0]) - scores[1])

    observed = gains(np.arange(len(targets)))
    from_seeds = observed.var(ddof=1) / len(observed)
    from_rows = _resampled_variance(lambda rows: gains(rows).mean(), len(targets))
    variance, gain = from_seeds + from_rows, float(observed.mean())
    if variance == 0:
        return gain, gain, gain
    freedom = variance**2 / (from_seeds**2 / (len(observed) - 1) + from_rows**2 / max(len(targets) - 1, 1))
    margin = float(stdtrit(freedom, 0.975) * variance**0.5)
    return gain, gain - margin, gain + margin
