"""Asks the stages in turn what comes next, and records it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tune.delivery import Delivery
from tune.planning.budget import Budget
from tune.planning.plan import Plan
from tune.study.record import Study
from tune.study.runs import Choice, Run


@dataclass(frozen=True)
class NoMoreTrials:
    """The tune stage's decision to start no further trial."""

    reason: str


Step = Run | NoMoreTrials | Choice


class Stage(ABC):
    """Proposes from the study's record alone and changes nothing, so that resuming needs no other state."""

    # The kinds of run that the later stages wait for.
    kinds: ClassVar[tuple[str, ...]]

    def __init__(self, agenda: "Agenda") -> None:
        self.plan, self.study, self.budget, self.delivery = agenda.plan, agenda.study, agenda.budget, agenda.delivery

    @abstractmethod
    def next_step(self, settled: bool) -> Step | None:
        """Return a run to start or a decision to record, or None if there is neither now.

        Until the earlier stages have `settled`, it may only propose runs that do not depend on their results.
        """


class Agenda:
    """Holds what all stages share."""

    def __init__(self, plan: Plan, study: Study, budget: Budget, stages: Sequence[type[Stage]]) -> None:
        self.plan, self.study, self.budget, self.delivery = plan, study, budget, Delivery(plan, study)
        self._stages = [stage(self) for stage in stages]

    def next_step(self) -> Step | None:
        settled = True
        for stage in self._stages:
            if step := stage.next_step(settled):
                return step
            settled = settled and not any(run.kind in stage.kinds for run in self.study.unfinished())
        return None

    def decide(self) -> Run | None:
        """Record the stages' decisions until one proposes a run, and return that without recording it."""
        while isinstance(step := self.next_step(), Choice | NoMoreTrials):
            if isinstance(step, Choice):
                self.study.choose(step)
            else:
                self.study.update(closed=step.reason)
        return step
