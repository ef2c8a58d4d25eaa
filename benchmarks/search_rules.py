"""Compares start-up counts and pruners by replaying a recorded study: `python -m benchmarks.search_rules STUDY`.

Record it with `--set search.sampler=random --set search.pruner=none`. The real coordinator then runs searches
in which each trial gets the curve of the nearest recorded one, so many sampler seeds cost no training.
"""

import argparse
import contextlib
import math
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from benchmarks.harness import Figure, report
from cls_core.tasks.catalogue import read_dataset
from tune.execution.coordinator import Coordinator
from tune.execution.jobs import Report
from tune.planning.plan import Plan, data_key
from tune.planning.resources import Node, Placement
from tune.stages.agenda import Agenda
from tune.stages.trials import Tune
from tune.study.record import Study
from tune.study.runs import Outcome, Run, State
from tune.study.space import Dimension

_TRIALS, _WORKERS = 12, 2
_ALTERNATIVES = [(2, "halving"), (4, "halving"), (7, "halving"), (10, "halving"), (4, "median"), (4, "none")]


def _distance(dimension: Dimension, first: Any, second: Any) -> float:
    if dimension.choices is not None or first is None or second is None:
        return 0.25 * (first != second)
    scale = math.log if dimension.log else float
    return ((scale(first) - scale(second)) / (scale(dimension.high) - scale(dimension.low))) ** 2


def _replay(plan: Plan, recorded: list[Run]) -> tuple[float, float]:
    """The best complete trial's score, and the epochs spent."""

    def nearest(run: Run) -> Run:
        dimensions = plan.space.dimensions
        return min(
            recorded, key=lambda r: sum(_distance(d, r.point.get(d.key), run.point.get(d.key)) for d in dimensions)
        )

    study = Study.open_for(plan.name, plan.definition)
    coordinator = Coordinator(Agenda(plan, study, [Tune]), Placement(1, 0, None), [Node("replay", _WORKERS, 0)])
    tickets = map(str, count())
    while coordinator.next_job(next(tickets)) or coordinator.running:
        for ticket, attempt in list(coordinator.running.items()):
            history, seen = nearest(attempt.run).outcome.history, len(attempt.history) + 1
            state = State.COMPLETE if seen == len(history) else State.RUNNING
            coordinator.on_report(ticket, Report(Outcome(state, history[:seen])))
    return study.ranked()[0].score, sum(trial.outcome.history[-1].epoch for trial in study.finished())


def compare(source: Study, seeds: int) -> Iterator[Figure]:
    base, recorded = source.space.base, source.ranked()
    datasets = {data_key(base): read_dataset(base)}
    for startup, pruner in _ALTERNATIVES:
        rules = {"trials": _TRIALS, "sampler": "tpe", "startup_trials": startup, "pruner": pruner, "confirm": None}
        variants = (source.settings.model_copy(update={**rules, "seed": seed}) for seed in range(seeds))
        plans = [Plan(f"s{s.seed}", replace(source.definition, settings=s), datasets) for s in variants]
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            scores, epochs = zip(*(_replay(each, recorded) for each in plans), strict=True)
        detail = f"standard error {statistics.stdev(scores) / seeds**0.5:.4f}; {statistics.fmean(epochs):.1f} epochs"
        yield Figure(f"Best dev score: {startup} start-up trials, pruner {pruner}", statistics.fmean(scores), detail)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search_rules", description=__doc__)
    parser.add_argument("study")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    report(compare(Study(arguments.study), arguments.seeds))
