"""How a frozen encoder's score grows with the labelled rows, and what that says of twice as many."""

from dataclasses import replace

import numpy as np

from cls_core.config.own_metric import is_own
from cls_core.data.splitting import sample_rows
from cls_core.scoring.problem import ScoredRows
from cls_core.training.kernel_ridge import LEAVE_OUT_ROWS, leave_out
from cls_core.training.loop import Trainer
from cls_core.training.record import LearningCurve, error_of

# The rows are dealt into so many parts, each so many times over.
_DEALS = ((4, 2), (2, 2), (1, 1))
_FEWEST_GROUPS, _RESAMPLES = 40, 50


def measure_curve(trainer: Trainer) -> LearningCurve | None:
    """Of a finished training without steps. Each row is predicted from the others of its part."""
    # A dev file of the user's is never trained on, so it does not count among the rows.
    known = trainer.dataset.known if trainer.dataset.dev_is_held_out else trainer.dataset.train
    problem, added = trainer.problem, trainer.setup.added_rows[:LEAVE_OUT_ROWS]
    sample, random = sample_rows(known, problem, LEAVE_OUT_ROWS), np.random.default_rng(0)
    _, group_of = np.unique(known.groups[sample], return_inverse=True)
    if (groups := int(group_of.max()) + 1) < _FEWEST_GROUPS:
        return None
    features, rows, targets = trainer.frozen_features(), replace(trainer.setup.rows, times=None), known.targets[sample]
    # A user's own metric has no known best value, which a forecast needs.
    metric = problem.metrics[0] if is_own(trainer.goal.metric) else trainer.goal.metric

    def dealt(parts: int) -> ScoredRows:
        part_of, logits = (
            random.permutation(groups)[group_of] % parts,
            np.zeros((len(sample), problem.outputs), np.float32),
        )
        for is_member in (part_of == part for part in range(parts)):
            own = np.concatenate([sample[is_member], added])
            logits[is_member] = leave_out(
                features[own], trainer.network.layout, rows.take(own), is_member.sum(), trainer.loss
            ).logits
        return problem.judge(logits, targets, problem.calibrate(logits, targets, trainer.settings))

    with trainer.runtime.active():
        outcomes = [[dealt(parts) for _ in range(times)] for parts, times in _DEALS]
    sizes = [len(sample) // parts for parts, _ in _DEALS]

    def scores(drawn: np.ndarray) -> list[float]:
        return [
            float(np.mean([problem.score(one.take(drawn), targets[drawn])[metric] for one in same]))
            for same in outcomes
        ]

    def exponent(found: list[float]) -> float:
        return -float(np.polyfit(np.log(sizes), np.log([error_of(metric, score) for score in found]), 1)[0])

    indices, found = np.arange(len(sample)), scores(np.arange(len(sample)))
    draws = (np.bincount(random.integers(groups, size=groups), minlength=groups)[group_of] for _ in range(_RESAMPLES))
    spread = float(np.std([exponent(scores(indices.repeat(times))) for times in draws]))
    return LearningCurve(metric, sizes, found, exponent(found), spread)
