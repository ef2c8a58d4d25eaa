"""What a study has left to do, and whether its time budget allows it."""

import statistics
import time
from collections.abc import Collection

from cls_core.runtime.files import digest
from tune.stages.choose import candidates, missing_runs
from tune.study.record import Study
from tune.study.runs import Run
from tune.study.weights import Weights

# The search keeps at least this share of a budget; confirmation gets what it needs of the rest.
_SEARCH_SHARE = 0.5


class Agenda:
    def __init__(self, study: Study, weights: Weights) -> None:
        self.study, self.weights = study, weights
        self._spent_before: float = study.fact("seconds", 0.0)
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        """The study's running time, over all of its starts."""
        return self._spent_before + time.monotonic() - self._started

    @property
    def seconds_left(self) -> float | None:
        budget = self.study.settings.time_budget
        return None if budget is None else budget - self.seconds

    @property
    def deadline(self) -> float | None:
        """By the wall clock, since a job may wait for its worker to start."""
        left = self.seconds_left
        return None if left is None else time.time() + left

    def _request(self) -> str:
        return digest([self.study.definition["dimensions"], self.study.definition["settings"]])

    def close(self, stage: str, reason: str) -> None:
        """Start no more `trials` or `confirmations` until the user asks for something else."""
        self.study.remember(f"closed:{stage}", {"request": self._request(), "reason": reason})

    def why_closed(self, stage: str) -> str | None:
        closed = self.study.fact(f"closed:{stage}")
        return closed["reason"] if closed and closed["request"] == self._request() else None

    def wants_new_trial(self) -> bool:
        return len(self.study.trials) < self.study.settings.trials and not self.why_closed("trials")

    def has_time_for_trial(self, slots: int) -> bool:
        left, settings = self.seconds_left, self.study.settings
        if left is None or not self.study.trials:
            return True
        complete = [trial.seconds for trial in self.study.ranked()]
        if not complete:
            return left > 0
        typical, reserve = statistics.median(complete), 0.0
        if settings.confirm and settings.time_budget:
            runs = [trial.seconds for trial in candidates(self.study, self.weights)] * settings.confirm.seeds
            reserve = min(sum(runs) / slots + max(runs, default=0), (1 - _SEARCH_SHARE) * settings.time_budget)
        return left > typical + reserve

    def confirmations(self, running: Collection[tuple[int, int | None]] = ()) -> list[Run]:
        if self.why_closed("confirmations"):
            return []
        return [run for run in missing_runs(self.study, self.weights) if (run.number, run.seed) not in running]

    def has_work(self) -> bool:
        unfinished = len(self.study.finished()) < len(self.study.trials)
        return unfinished or self.wants_new_trial() or bool(self.confirmations())
