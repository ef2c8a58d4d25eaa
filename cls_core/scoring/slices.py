"""A score for each value of a column, and which values are clearly worse than the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cls_core.config.own_metric import is_own
from cls_core.runtime.errors import InputError
from cls_core.runtime.values import is_empty
from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import Problem, ScoredRows
from cls_core.scoring.spelling import label_key
from cls_core.scoring.uncertainty import metric_scorer, standard_error

MOST_VALUES = 200
# The chance that any value is marked although all are alike.
_RISK = 0.05
# A value is marked unless so many random sets of rows score as badly, out of as many as the risk calls for.
_AS_BAD, _FEWEST_DRAWS = 5, 100
# So many standard errors behind, further draws would change nothing.
_BEYOND_DOUBT, _ROWS_FOR_NORMALITY = 6, 50
_RANGES = {"loss": (0, np.inf), "mse": (0, np.inf), **dict.fromkeys(("kappa", "mcc", "pearson", "spearman"), (-1, 1))}


def rows_by_value(cells: Sequence[Any], column: object) -> dict[str, np.ndarray]:
    """Spellings that differ only in case or spacing are one value, under the commonest."""
    found, spelt = defaultdict(list), ["(empty)" if is_empty(cell) else label_key(str(cell)) for cell in cells]
    for row, text in enumerate(spelt):
        found[" ".join(text.casefold().split())].append(row)
    if len(found) > MOST_VALUES:
        raise InputError(
            f"The column {column!r} has {len(found):,} different values, and the limit for slices is {MOST_VALUES}. "
            "Name a column with fewer, or sort its values into ranges."
        )
    return {Counter(spelt[row] for row in rows).most_common(1)[0][0]: np.array(rows) for rows in found.values()}


def _against_chance(score: float, size: int, draw: Callable[[], float], values: int) -> tuple[float, bool]:
    """The spread of the scores of random sets of as many rows, and whether this score is below nearly all of them."""
    drawn = [draw() for _ in range(_FEWEST_DRAWS)]
    spread, as_bad = float(np.std(drawn)), sum(other <= score for other in drawn)
    is_sure = size >= _ROWS_FOR_NORMALITY and score < np.mean(drawn) - _BEYOND_DOUBT * spread
    for _ in range(0 if is_sure else round(_AS_BAD * values / _RISK) - _FEWEST_DRAWS):
        if as_bad >= _AS_BAD:
            break
        as_bad += draw() <= score
    return spread, as_bad < _AS_BAD


def score_slices(
    slices: dict[str, np.ndarray],
    outcomes: ScoredRows,
    targets: np.ndarray,
    groups: np.ndarray,
    problem: Problem,
    metric: str,
    focus: int | None,
) -> list[dict[str, Any]]:
    """The worst first. Each also has the precision and recall of the class in `focus`, if there is one."""
    scorer, random, found = metric_scorer(problem, metric), np.random.default_rng(0), []
    limits = (-np.inf, np.inf) if is_own(metric) else _RANGES.get(metric, (0, 1))
    for value, rows in slices.items():
        own, size = outcomes.take(rows), len(np.unique(groups[rows]))

        def draw(size: int = size) -> float:
            drawn = random.choice(len(targets), size, replace=False)
            return scorer(outcomes.take(drawn), targets[drawn])

        spread, is_worse = _against_chance(merit := scorer(own, targets[rows]), size, draw, len(slices))
        # Resampling a few rows that are all right, or all wrong, would show no uncertainty at all.
        margin = 1.96 * max(standard_error(own, targets[rows], groups[rows], scorer), spread)
        score = direction(metric) * merit
        interval = np.clip([score - margin, score + margin], *limits).tolist()
        found.append({"value": value, "rows": len(rows), "score": score, "interval": interval, "worse": is_worse})
        if focus is not None:
            of_class = problem.per_class(own.predicted, targets[rows])[focus]
            found[-1].update({key: of_class[key] for key in ("label", "precision", "recall")})
    return sorted(found, key=lambda row: direction(metric) * row["score"])
