"""Stops weak trials, comparing them at equal fractions of their training."""

from collections.abc import Iterable, Sequence

from cls_core.training.record import Evaluation, merit

# Stages are tenths of a trial's own schedule, so trials of different lengths line up.
_STAGES = 10
# The best merit so far, by stage.
Curve = dict[int, tuple[float, float]]
# A trial is judged at its first evaluation from each of these stages on, and one in so many goes on.
_RUNGS: dict[str, dict[int, int]] = {"halving": {2: 4, 4: 2, 6: 2}, "median": {4: 2, 7: 2}, "none": {}}
_FEWEST_RIVALS = {"halving": 1, "median": 3}
_CLEARLY_LOWER_LOSS = 0.9


def _stage(evaluation: Evaluation) -> int:
    return evaluation.step * _STAGES // evaluation.total_steps


def progress_curve(history: Sequence[Evaluation], metric: str, complete: bool = False) -> Curve:
    """A `complete` trial that stopped early, by patience, keeps its score to the end."""
    if not history:
        return {}
    return {
        stage: max(merit(evaluation.metrics, metric) for evaluation in history if _stage(evaluation) <= stage)
        for stage in range(_stage(history[0]), (_STAGES if complete else _stage(history[-1])) + 1)
    }


def _overtakes(own: tuple[float, float], other: tuple[float, float]) -> bool:
    """Small dev sets tie often, and a trial that only equals an earlier one is not worth finishing.

    The loss still tells apart trials that all score alike because none has learnt enough yet.
    """
    (score, negated_loss), (other_score, other_negated_loss) = own, other
    return score > other_score or (score == other_score and negated_loss > _CLEARLY_LOWER_LOSS * other_negated_loss)


def should_prune(pruner: str, history: Sequence[Evaluation], metric: str, rivals: Iterable[Curve]) -> bool:
    """Asynchronous successive halving over the stored curves, so a restart forgets nothing.

    Optuna's pruners do not fit: one ignores pruned and running rivals, and the other compares a trial that
    passes a rung late with those that passed it early.
    """
    stage = _stage(history[-1])
    previous = _stage(history[-2]) if len(history) > 1 and not history[-2].in_warmup else 0
    reached = [one_in for rung, one_in in _RUNGS[pruner].items() if previous < rung <= stage]
    if history[-1].in_warmup or not reached:
        return False
    merits = [curve[stage] for curve in rivals if stage in curve]
    if len(merits) < _FEWEST_RIVALS[pruner]:
        return False
    own, places = progress_curve(history, metric)[stage], max(1, (len(merits) + 1) // max(reached))
    return sum(not _overtakes(own, other) for other in merits) >= places
