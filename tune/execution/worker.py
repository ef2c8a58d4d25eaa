"""Does one job, a report at a time. It knows nothing of Ray."""

import os
import platform
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.models.folder import model_files
from cls_core.runtime.device import breaks_the_process
from cls_core.runtime.errors import Diverged, InputError, OutOfMemory, WorkFailed, first_line
from cls_core.screening.variants import screen_encoder, screen_sample
from cls_core.training.frozen import Cache
from cls_core.training.loop import Trainer
from cls_core.training.memory import ShrinkingRun
from cls_core.training.record import Variant
from tune.execution.jobs import Job, Report
from tune.stages.pruning import may_be_judged
from tune.study.runs import WORST, Outcome, State

CUT_REASON = "cut short by the time budget"
# A report costs the driver as much as a small model's epoch, so quick evaluations share one.
_SECONDS_BETWEEN_REPORTS = 2


class _OutOfTime(Exception):
    """The deadline has passed, and the study can do without this run."""


class Worker:
    """`localise` points a config at this machine's copies of local model folders."""

    def __init__(
        self,
        job: Job,
        datasets: Mapping[str, Dataset],
        cache: Cache,
        localise: Callable[[RunConfig], RunConfig] = lambda config: config,
    ) -> None:
        self.job, self._dataset, self._cache, self._localise = job, datasets[job.data_key], cache, localise
        self.started = self._began = 0.0
        self._run: ShrinkingRun | None = None
        self._variants: list[Variant] = []

    def advance(self) -> Report:
        try:
            report = self._advance()
        except _OutOfTime:
            report = Report(self._outcome(State.CUT, reason=CUT_REASON))
        except Exception as error:
            # To Tune an escaping error means a dead worker, which it then replaces.
            if breaks_the_process(error):
                raise
            is_worded = isinstance(error, WorkFailed | InputError)
            reason = str(error) if is_worded else f"{type(error).__name__}: {first_line(error)}"
            at_fault = isinstance(error, Diverged | OutOfMemory)
            outcome = self._outcome(State.FAILED, reason=reason, values_at_fault=at_fault)
            report = Report(outcome, traceback=traceback.format_exc())
        if report.outcome.state is not State.RUNNING:
            self._run = None
        return report

    @property
    def _is_late(self) -> bool:
        return self.job.deadline is not None and time.time() >= self.job.deadline

    def _on_batch(self) -> None:
        if self._is_late and not self.job.must_give_a_model:
            raise _OutOfTime

    def _on_step(self, trainer: Trainer) -> None:
        if self._is_late and self.job.must_give_a_model:
            trainer.stop_here()

    def _outcome(self, state: State, **facts: Any) -> Outcome:
        now, worker = time.time(), f"{platform.node()}:{os.getpid()}"
        return Outcome(state, seconds=now - self.started, began=self._began, ended=now, worker=worker, **facts)

    def _start(self) -> ShrinkingRun:
        job, dataset, config = self.job, self._dataset, self._localise(self.job.config)
        if job.screen is not None:
            dataset = screen_sample(dataset, config, with_dev=config.data.fold_dev)
            self._variants = screen_encoder(config, dataset, job.screen, self._cache, self._on_batch)
            config = config.replace(self._variants[0].settings)
        return ShrinkingRun(config, dataset, rows=job.fold and job.fold[0], cache=self._cache, on_batch=self._on_batch)

    def _advance(self) -> Report:
        if self._run is None:
            self.started = time.time()
            self._run = self._start()
        report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        while True:
            self._run.advance(self._on_step)
            trainer = self._run.trainer
            if trainer.done or may_be_judged(trainer.history) or time.monotonic() >= report_at:
                break
        self._began = self._began or trainer.ready_at
        facts = {
            "history": list(trainer.history),
            "resolved": trainer.resolved,
            "rows": trainer.data_rows,
            "examples_per_second": trainer.examples_per_second,
        }
        return self._last_report(trainer, facts) if trainer.done else Report(self._outcome(State.RUNNING, **facts))

    def _last_report(self, trainer: Trainer, facts: dict[str, Any]) -> Report:
        """A run without dev has no score of its own, so its last evaluation gets that of its fold or its screen."""
        job, history = self.job, facts["history"]
        held = trainer.held_out(job.fold and job.fold[1])
        if self._variants:
            history[-1] = replace(history[-1], metrics=self._variants[0].metrics, smooth=self._variants[0].smooth)
        elif job.fold and held:
            metrics = trainer.problem.score(held.outcomes, held.targets)
            history[-1] = replace(history[-1], metrics=metrics, smooth=float(held.outcomes.brier_scores.mean()))
        predictions, calibration = (held.outcomes, held.calibration) if held else (None, None)
        if self._variants:
            merit = (self._variants[0].smooth, -self._variants[0].metrics["loss"])
        else:
            merit = trainer.goal.merit(trainer.best) if trainer.has_dev else WORST
        files = model_files(trainer, job.config) if merit >= job.merit_to_beat else {}
        state, reason = (State.CUT, CUT_REASON) if trainer.was_stopped else (State.COMPLETE, "")
        outcome = self._outcome(state, **facts, calibration=calibration, variants=self._variants, reason=reason)
        return Report(outcome, {name: np.frombuffer(content, np.uint8) for name, content in files.items()}, predictions)
