"""Does one job, an evaluation at a time. It knows nothing of Ray."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from typing import Any

from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.models.folder import model_files
from cls_core.runtime.errors import Diverged, InputError, OutOfMemory, WorkFailed, first_line
from cls_core.training.loop import Trainer
from cls_core.training.memory import ShrinkingRun
from cls_core.training.record import merit
from tune.execution.jobs import Job, Report
from tune.study.runs import USED_KEYS


class Worker:
    def __init__(self, job: Job, datasets: Mapping[str, Dataset], localise: Callable[[RunConfig], RunConfig]) -> None:
        self.job, self._datasets, self._localise = job, datasets, localise
        self.started = self._began = 0.0
        self._run: ShrinkingRun | None = None

    def advance(self) -> Report:
        try:
            report = self._advance()
        except Exception as error:  # to Tune, an escaping error would look like a dead worker
            is_worded = isinstance(error, WorkFailed | InputError)
            failure = str(error) if is_worded else f"{type(error).__name__}: {first_line(error)}"
            report = Report(None, True, self._clock(), failure, isinstance(error, Diverged | OutOfMemory))
        if report.done:
            self._run = None
        return report

    def _on_step(self, trainer: Trainer) -> None:
        if self.job.deadline is not None and time.time() >= self.job.deadline:
            trainer.stop_here()

    def _clock(self) -> dict[str, Any]:
        now, worker = time.time(), f"{platform.node()}:{os.getpid()}"
        return {"seconds": now - self.started, "began": self._began, "ended": now, "worker": worker}

    def _advance(self) -> Report:
        job = self.job
        if self._run is None:
            self.started = time.time()
            self._run = ShrinkingRun(self._localise(job.config), self._datasets[job.data_key])
        evaluation = self._run.advance(self._on_step)
        trainer = self._run.trainer
        self._began = self._began or trainer.ready_at
        settings = trainer.config.flat()
        facts = {
            **self._clock(),
            "used": {key: settings[key] for key in USED_KEYS},
            "examples_per_second": trainer.examples_per_second,
            "device": trainer.runtime.device.type,
        }
        if not trainer.done:
            return Report(evaluation, False, facts)
        if job.is_confirmation:
            return Report(evaluation, True, facts, dev_outcomes=trainer.best_outcomes())
        could_win = job.merit_to_beat is None or merit(trainer.best.metrics, trainer.metric) > job.merit_to_beat
        return Report(evaluation, True, facts, files=model_files(trainer) if could_win else {})
