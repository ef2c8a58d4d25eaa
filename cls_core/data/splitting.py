"""Holds out a dev set: stratified, always the same, and with equal inputs on one side."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from cls_core.config.schema import Problem
from cls_core.runtime.errors import InputError

# Not train.seed: runs with different seeds must be scored on the same rows.
_SPLIT_SEED = 20_200_115
_REGRESSION_STRATA = 10


def dev_size(rows: int, fraction: float | None) -> float:
    return rows * fraction if fraction else min(max(0.1 * rows, min(0.2 * rows, 500)), 10_000)


def _strata(targets: np.ndarray, problem: Problem) -> np.ndarray:
    if problem == "single_label":
        return targets
    if problem == "regression":
        return targets.argsort(kind="stable").argsort() * min(_REGRESSION_STRATA, len(targets) // 2) // len(targets)
    # A multi-label row goes with its rarest label.
    strata = np.full(len(targets), -1)
    for label in np.argsort(-targets.sum(axis=0), kind="stable"):
        strata[targets[:, label]] = label
    return strata


def hold_out(
    keys: Sequence[Hashable], targets: np.ndarray, problem: Problem, fraction: float | None, source: str
) -> tuple[np.ndarray, np.ndarray]:
    """Indices of the train and dev rows. Rows with equal keys stay together; train keeps every label."""
    first_rows: dict[Hashable, int] = {}
    group_of = np.array([first_rows.setdefault(key, row) for row, key in enumerate(keys)])
    sizes = np.bincount(group_of, minlength=len(keys))
    strata = _strata(targets, problem)
    groups_by_stratum = defaultdict(list)
    for group in np.random.default_rng(_SPLIT_SEED).permutation(np.flatnonzero(sizes)).tolist():
        groups_by_stratum[int(strata[group])].append(group)

    share = dev_size(len(keys), fraction) / len(keys)
    held = np.zeros(len(keys), dtype=bool)
    owed = 0.0
    for _, groups in sorted(groups_by_stratum.items()):
        # Rounding is carried from class to class, so many small classes still add up to the share.
        owed += share * sizes[groups].sum()
        for position, group in enumerate(groups[1:]):
            rare_class_needs_one = position == 0 and len(groups) >= 5
            if sizes[group] <= 2 * owed or rare_class_needs_one:
                held[group] = True
                owed = max(owed - sizes[group], -0.5)
    in_dev = held[group_of]

    if problem != "regression":
        # Equal texts with different labels can carry a label's only rows to dev.
        present = np.unique(targets[~in_dev]) if targets.ndim == 1 else targets[~in_dev].any(axis=0)
        lost = ~np.isin(targets, present) if targets.ndim == 1 else targets[:, ~present].any(axis=1)
        in_dev &= ~np.isin(group_of, group_of[lost])
    if not in_dev.any():
        raise InputError(f"{source}: too few different rows to hold out a dev set. Add rows, or give a dev split.")
    return np.flatnonzero(~in_dev), np.flatnonzero(in_dev)
