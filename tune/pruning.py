"""Stops weak trials, comparing them at equal fractions of their training."""

import copy
from collections.abc import Sequence

import optuna
from optuna.trial import FrozenTrial, create_trial

from cls_core.metrics import direction
from cls_core.training.record import Evaluation
from tune.records import Run
from tune.settings import SearchSettings

# Optuna's steps are tenths of a trial's own schedule, so trials of different lengths line up.
_STAGES = 10
# High rates start slowly and often win, so nothing is judged before this stage.
_FIRST_JUDGED_STAGE = 4
_COMPLETE_BEFORE_PRUNING = 3


def _stage(evaluation: Evaluation) -> int:
    return evaluation.step * _STAGES // evaluation.total_steps


def _best_by_stage(history: Sequence[Evaluation], metric: str, last_stage: int) -> dict[int, float]:
    best = max if direction(metric) > 0 else min
    return {
        stage: best(evaluation.metrics[metric] for evaluation in history if _stage(evaluation) <= stage)
        for stage in range(max(_stage(history[0]), min(_FIRST_JUDGED_STAGE, last_stage)), last_stage + 1)
    }


def progress_curve(trial: Run) -> dict[int, float]:
    """The best score so far at each stage. A trial that stopped early by patience keeps its score to the end."""
    if trial.outcome is None or trial.best is None:
        return {}
    history = trial.outcome.history
    return _best_by_stage(
        history, trial.metric, _STAGES if trial.state == "complete" else _stage(history[-1])
    )


def _no_slower_than(trial: Run, trials: Sequence[Run]) -> optuna.Study:
    """On a latency front, a fast model competes only with those that are at least as fast."""
    rivals = optuna.create_study(direction="maximize" if direction(trial.metric) > 0 else "minimize")
    for other in trials:
        if other.state == "complete" and (other.latency_ms or 0) <= (trial.latency_ms or 0):
            rivals.add_trial(create_trial(value=other.score, intermediate_values=progress_curve(other)))
    return rivals


def should_prune(
    study: optuna.Study,
    row: FrozenTrial,
    trial: Run,
    history: Sequence[Evaluation],
    trials: Sequence[Run],
    settings: SearchSettings,
) -> bool:
    stage = _stage(history[-1])
    is_new_stage = len(history) == 1 or _stage(history[-2]) < stage
    if trial.number == 0 or settings.pruner == "none" or history[-1].in_warmup:
        return False
    if stage < _FIRST_JUDGED_STAGE or not is_new_stage:
        return False
    # The row gets its curve only when the trial ends, so an attempt that died leaves nothing behind.
    current = copy.copy(row)
    current.intermediate_values = _best_by_stage(history, trial.metric, stage)
    if settings.pruner == "halving" and not settings.seeks_front:
        return optuna.pruners.SuccessiveHalvingPruner(_FIRST_JUDGED_STAGE, reduction_factor=2).prune(
            study, current
        )
    rivals = _no_slower_than(trial, trials) if settings.seeks_front else study
    return optuna.pruners.MedianPruner(_COMPLETE_BEFORE_PRUNING).prune(rivals, current)
