"""Finds the few targets or weights that would outweigh all other rows, as a 9999 that stands for "unknown" does."""

import numpy as np

from cls_core.scoring.spelling import Place

_MOST_SHARE = 0.1
# How many times further out than every other row they must lie. Weights that balance classes differ a lot by design.
_GAPS = {"target": 10, "weight": 100}


def describe_outliers(values: np.ndarray, what: str, place: Place) -> str:
    """Empty where there are none. `what` is `target` or `weight`."""
    distances = np.abs(values - np.median(values)) if what == "target" else values
    order = np.argsort(-distances, kind="stable")
    ranked, most = distances[order], min(max(1, int(_MOST_SHARE * len(values))), len(values) - 2)
    is_apart = (ranked[:most] >= _GAPS[what] * ranked[1 : most + 1]) & (ranked[1 : most + 1] > 0)
    outweighs = 2 * np.square(ranked[:most]).cumsum() > np.square(ranked).sum()
    if most < 1 or not (is_apart & outweighs).any():
        return ""
    count = int(np.flatnonzero(is_apart & outweighs)[-1]) + 1
    rest, others = values[order[count:]], f", like {count - 1:,} more," if count > 1 else ""
    return (
        f"{place(int(order[0]))}: the {what} {values[order[0]]:g}{others} outweighs all other rows, "
        f"whose {what}s run from {rest.min():g} to {rest.max():g}."
    )
