"""What every stage is given: the plan, the record, and how much time there is."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from cls_core.config.schema import RunConfig
from cls_core.runtime.files import digest
from tune.planning.plan import ALL_ROWS, Plan
from tune.study.files import Weights
from tune.study.record import Study
from tune.study.runs import Kind, Outcome, Run, State

# A run that has all cores to itself is this much faster than one of several, or more.
SPEED_UP_ALONE = 1.6
# To load an encoder and send a model, whatever the data.
_SECONDS_PER_PARAMETER = 3e-8
# The share by which a trial that has started may take the search past its planned time.
_GRACE = 0.05


class Stage(ABC):
    """Says what to run next from the study's record alone, so that resuming needs no other state."""

    # The kinds of run that it asks for.
    kinds: ClassVar[tuple[Kind, ...]]

    def __init__(self, agenda: "Agenda") -> None:
        self.agenda, self.plan, self.study, self.weights = agenda, agenda.plan, agenda.study, agenda.weights

    @abstractmethod
    def next_run(self, settled: bool) -> Run | None:
        """None if it has nothing to start now.

        Until the earlier stages have `settled`, it may only ask for runs that do not depend on their results.
        """


class Agenda:
    """Asks the stages in turn, and keeps the study's clock."""

    def __init__(self, plan: Plan, study: Study, stages: Sequence[type[Stage]]) -> None:
        self.plan, self.study, self.weights = plan, study, Weights(study)
        # How many runs fit at once. The executor's nodes decide it.
        self.slots = 1
        self._spent_before, self._started = study.header.seconds, time.monotonic()
        self._work: dict[str, float] = {}
        self._reopen()
        self._stages = [stage(self) for stage in stages]

    def _reopen(self) -> None:
        """Trials that were interrupted, or cut while there is now more time, run again. Other runs are asked anew."""
        for run in list(self.study.runs.values()):
            if run.state is State.RUNNING or (run.state is State.CUT and not self.is_over):
                if run.kind is Kind.TRIAL:
                    self.study.put(replace(run, outcome=None))
                else:
                    self.study.forget(run)

    def start_next(self) -> Run | None:
        """Record the next run, as running. None if none can start before a running one has ended."""
        settled = True
        for stage in self._stages:
            if run := stage.next_run(settled):
                return self.study.put(run)
            settled = settled and not any(run.kind in stage.kinds for run in self.study.unfinished())
        return None

    def has_work(self) -> bool:
        return bool(self.study.unfinished() or self.start_next())

    @property
    def request(self) -> str:
        """Changes when the user asks for more."""
        definition = self.study.definition
        return digest([[d.describe() for d in definition.dimensions], definition.settings.model_dump(mode="json")])

    @property
    def seconds(self) -> float:
        """The study's running time, over all of its starts."""
        return self._spent_before + time.monotonic() - self._started

    @property
    def deadline(self) -> float | None:
        """By the wall clock, since a job may wait for its worker to start."""
        budget = self.study.settings.time_budget
        return None if budget is None else time.time() + budget - self.seconds

    @property
    def is_over(self) -> bool:
        budget = self.study.settings.time_budget
        return budget is not None and self.seconds >= budget

    def allows(self, seconds: float) -> bool:
        allowance = self.plan.allowance
        return allowance is None or self.seconds + seconds <= allowance

    def would_overrun(self, run: Run, so_far: Outcome) -> bool:
        """Whether a trial of a search that plans its own time will, at its present pace, end too late."""
        if run.kind is not Kind.TRIAL or run.is_base or self.study.settings.time_budget or not self.plan.allowance:
            return False
        remaining = (so_far.ended - so_far.began) * (1 / so_far.history[-1].progress - 1)
        return not self.allows(remaining + self.delivery_estimate(run.config) - _GRACE * self.plan.allowance)

    def _work_of(self, config: RunConfig) -> float:
        key = digest(config.flat())
        if key not in self._work:
            self._work[key] = self.plan.cost(config).training_work_per_row
        return self._work[key]

    def _speed(self, config: RunConfig) -> float:
        """Multiplications per second, from the timed runs that are most like this one."""
        encoder = config.flat().get("model.name")
        trials = [
            (run, self._work_of(run.config) * run.outcome.rows / run.seconds)
            for run in self.study.trials[-20:]
            if run.outcome and run.state is State.COMPLETE and run.outcome.rows and run.seconds
        ]
        screens = [
            (run, self._work_of(run.config) / run.outcome.variants[0].seconds_per_text)
            for run in self.study.of_kind(Kind.SCREEN)
            if run.outcome and run.outcome.variants
        ]
        alike = [[s for run, s in runs if run.config.flat().get("model.name") == encoder] for runs in (trials, screens)]
        if speeds := next(filter(None, alike), None):
            return statistics.median(speeds)
        # Small encoders make less of a processor than large ones, so the fastest run says most about a new one.
        return max([self.plan.guessed_speed, *(speed for _, speed in trials + screens)])

    def estimate(self, config: RunConfig, rows: int | None = None) -> float:
        """Seconds for one run of this config on one slot, by default on the rows that it asks for."""
        dataset = self.plan.dataset(config)
        rows = rows or len(dataset.known if config.data.fold_dev else dataset.train)
        fixed = _SECONDS_PER_PARAMETER * self.plan.cost(config).parameters
        return fixed + self._work_of(config) * rows / self._speed(config)

    def delivery_estimate(self, config: RunConfig) -> float:
        """Seconds to keep back, should this config win. A frozen encoder's features are in the cache by then."""
        if not self.plan.samples and not (self.plan.refits and config.takes_steps):
            return 0.0
        final = config.replace({**ALL_ROWS, "data.fold_dev": self.plan.refits})
        return self.estimate(final) / (SPEED_UP_ALONE if self.slots > 1 else 1)
