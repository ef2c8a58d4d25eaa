"""Does one job, a report at a time. It knows nothing of Ray."""

import io
import os
import platform
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.data.splitting import Partition, sampled
from cls_core.models.folder import model_files
from cls_core.runtime.device import GpuLoad, breaks_the_process, choose_device
from cls_core.runtime.errors import Diverged, InputError, OutOfMemory, WorkFailed, first_line
from cls_core.screening.learning_curve import measure_curve
from cls_core.screening.variants import screen_encoder
from cls_core.training.frozen import Cache
from cls_core.training.loop import Trainer
from cls_core.training.memory import ShrinkingRun
from cls_core.training.record import LearningCurve
from tune.execution.jobs import STATE, Job, Report
from tune.planning.plan import data_key
from tune.stages.pruning import may_be_judged
from tune.study.runs import Outcome, State

CUT_REASON = "cut short for lack of time"
# A report costs the driver as much as a small model's epoch, so quick evaluations share one.
_SECONDS_BETWEEN_REPORTS = 2


class _OutOfTime(Exception):
    """The job's time has passed, and the study can do without this run."""


class _Pause(Exception):
    """The driver may no longer want this run, and can only say so in answer to a report."""


class Worker:
    """`localise` points a config at this machine's copies of local model folders. A group reaches it at `address`."""

    def __init__(
        self,
        job: Job,
        datasets: Mapping[str, Dataset],
        cache: Cache,
        localise: Callable[[RunConfig], RunConfig] = lambda config: config,
        clock: Callable[[], float] = time.time,
        address: str = "127.0.0.1",
    ) -> None:
        self.job, self._datasets, self._cache, self._localise, self._clock = job, datasets, cache, localise, clock
        self.started: float | None = None
        self._outcome = Outcome(State.RUNNING, worker=f"{platform.node()}:{os.getpid()}")
        self._run: ShrinkingRun | None = None
        self._state: np.ndarray | None = None
        self._first_step, self._report_at = 0, 0.0
        self._address, self._membership = address, ExitStack()
        self._load: GpuLoad | None = None
        # The last report, while the model waits to be asked for.
        self._ended: Report | None = None

    def advance(self) -> Report:
        """The first report only says that the job has a worker."""
        if self.started is None:
            self.started = self._clock()
            return self._report(State.RUNNING)
        try:
            report = self._advance()
        except _OutOfTime:
            self._save_state()
            report = self._report(State.CUT, CUT_REASON)
        except Exception as error:
            # To Tune an escaping error means a dead worker, which it then replaces.
            if breaks_the_process(error):
                raise
            is_worded = isinstance(error, WorkFailed | InputError)
            reason = str(error) if is_worded else f"{type(error).__name__}: {first_line(error)}"
            self._note(values_at_fault=isinstance(error, Diverged | OutOfMemory))
            report = replace(self._report(State.FAILED, reason), traceback=traceback.format_exc())
        if report.outcome.state is not State.RUNNING and not report.has_model:
            self._run = None
        return report

    @property
    def _seconds(self) -> float:
        return self._clock() - (self.started or 0)

    def _on_batch(self) -> None:
        if self._seconds >= self.job.seconds and not self.job.must_give_a_model:
            raise _OutOfTime

    def _on_step(self, trainer: Trainer) -> None:
        if not self._first_step:
            # A run that goes on from a state does not begin at step 1.
            self._first_step = trainer.step
            self._note(began=self._clock())
            self._load = GpuLoad(trainer.runtime.device)
        if self._load:
            self._load.sample()
        if self._seconds >= self.job.seconds and self.job.must_give_a_model and trainer.step < trainer.last_step:
            self._save_state()
            trainer.stop_here()
        if (
            self.job.run.policy.ends_with_choice
            and self._clock() >= self._report_at
            and trainer.step < trainer.last_step
        ):
            raise _Pause

    def _is_too_slow(self, trainer: Trainer) -> bool:
        """Whether a run that the study can do without will, at its pace so far, end too late."""
        pace = (self._clock() - self._outcome.began) / max(trainer.step - self._first_step, 1)
        can_be_spared = self.job.run.policy.prunable and not self.job.must_give_a_model
        return can_be_spared and self._seconds + pace * (trainer.last_step - trainer.step) > self.job.seconds

    def _save_state(self) -> None:
        policy = self.job.run.policy
        if (policy.keeps_state or policy.is_continued) and self._run and self._run.has_stepped:
            torch.save((trainer := self._run.trainer).state_dict(), content := io.BytesIO())
            self._state = np.frombuffer(content.getbuffer(), np.uint8)
            self._note(saved_at=trainer.step / trainer.last_step)

    def _note(self, **facts: Any) -> None:
        self._outcome = replace(self._outcome, **facts)

    def _report(self, state: State, reason: str = "") -> Report:
        self._note(state=state, reason=reason, seconds=self._seconds, ended=self._clock())
        return Report(self._outcome, state=self._state)

    def start(self, state: dict[str, Any] | None) -> ShrinkingRun:
        """Build the training, after the screen if the job is one."""
        job, config, rows = self.job, self._localise(self.job.config), self.job.rows
        dataset = sampled(self._datasets[data_key(job.config)], *config.data.sample_sizes)
        if job.run.is_screen:
            rows = Partition.of(dataset := dataset.only(rows.trained))
            self._note(variants=screen_encoder(config, dataset, job.pinned, self._cache, self._on_batch))
            config = config.replace(self._outcome.variants[0].settings)
        if job.invitation:
            self._membership.enter_context(job.invitation.joined(choose_device(config.train.device), self._address))
        options = {"rows": rows, "cache": self._cache, "on_batch": self._on_batch, "group": job.group}
        return ShrinkingRun(config, dataset, state, **options)

    def model_files(self, trainer: Trainer) -> dict[str, bytes]:
        return model_files(trainer, self.job.config)

    def curve(self, trainer: Trainer) -> LearningCurve | None:
        return measure_curve(trainer)

    def _advance(self) -> Report:
        if self._run is None:
            saved = io.BytesIO(self.job.files[STATE].data) if STATE in self.job.files else None
            state, run = torch.load(saved, "cpu", weights_only=True) if saved else None, self.job.run
            if state and run.continues and run.continues.run != run.name:
                state["history"] = []  # the other run was scored on other rows
            self._run = self.start(state)
        if self._ended:
            files = self.model_files(self._run.trainer)
            arrays = {name: np.frombuffer(content, np.uint8) for name, content in files.items()}
            return replace(self._ended, has_model=False, files=arrays)
        self._report_at = self._clock() + _SECONDS_BETWEEN_REPORTS
        with suppress(_Pause):
            while True:
                self._run.advance(self._on_step)
                trainer = self._run.trainer
                if trainer.done or may_be_judged(trainer.history) or self._clock() >= self._report_at:
                    break
        trainer = self._run.trainer
        self._note(history=list(trainer.history), resolved=trainer.resolved, rows=trainer.data_rows)
        self._note(examples_per_second=trainer.examples_per_second, gpu_load=self._load and self._load.shares())
        if trainer.done:
            # Only now: leaving a group in the middle of a step may hang, so the driver ends such workers instead.
            self._membership.close()
            return self._report(State.COMPLETE) if self.job.group.rank else self._end(trainer)
        if self._is_too_slow(trainer):
            raise _OutOfTime
        return self._report(State.RUNNING)

    def _end(self, trainer: Trainer) -> Report:
        if variants := self._outcome.variants:
            # A screen has no dev rows, so its evaluation gets the scores of its best variant.
            history = self._outcome.history
            history[-1] = replace(history[-1], metrics=variants[0].metrics, smooth=variants[0].smooth)
        if held := trainer.held_out():
            self._note(calibration=held.calibration)
        if self.job.run.policy.is_continued:
            self._save_state()
        if self.job.run.policy.measures_curve:
            self._note(curve=self.curve(trainer))
        report = self._report(State.CUT, CUT_REASON) if trainer.was_stopped else self._report(State.COMPLETE)
        self._ended = replace(report, has_model=True, predictions=held.outcomes if held else None)
        return self._ended
