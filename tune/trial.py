"""The Ray Trainable: a thin adapter around the loop. Each step is one evaluation."""

import gc
import os
import platform
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import tune

from cls_core.config import RunConfig
from cls_core.dataset import Dataset
from cls_core.errors import Diverged, InputError, OutOfMemory, WorkFailed, first_line
from cls_core.files import digest, write_folder
from cls_core.model_folder import model_files
from cls_core.training.loop import Trainer
from cls_core.training.memory import ShrinkingRun
from cls_core.training.record import merit
from tune.jobs import Envelope, Job, Report
from tune.records import USED_KEYS


class TrainingTrial(tune.Trainable):
    """Ray reuses the actor, so imports, tokenized data and probes stay warm from trial to trial."""

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], datasets: Mapping[str, Dataset], folders: Mapping[str, ray.ObjectRef]
    ) -> None:
        self.datasets, self.folders = datasets, folders
        self.copies = tempfile.TemporaryDirectory(prefix="clstune-")
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.job: Job = new_config["job"]
        self.run: ShrinkingRun | None = None
        self.started = self.began = 0.0
        return True

    def cleanup(self) -> None:
        self.copies.cleanup()

    def step(self) -> dict[str, Any]:
        try:
            report = self._advance()
        except Exception as error:  # to Tune, an escaping error would look like a dead worker
            is_worded = isinstance(error, WorkFailed | InputError)
            failure = str(error) if is_worded else f"{type(error).__name__}: {first_line(error)}"
            report = Report(None, True, self._clock(), failure, isinstance(error, Diverged | OutOfMemory))
        if report.done:
            self.run = None
        return {"envelope": Envelope(report)}

    def _with_local_copies(self, config: RunConfig) -> RunConfig:
        changes = {}
        for key, value in config.flat().items():
            if isinstance(value, str) and value in self.folders:
                changes[key] = str(copy := Path(self.copies.name) / digest(value))
                if not copy.exists():
                    write_folder(copy, ray.get(self.folders[value]))
        return config.replace(changes)

    def _on_step(self, trainer: Trainer) -> None:
        now = time.time()
        self.began = self.began or now
        if self.job.deadline is not None and now >= self.job.deadline:
            trainer.stop_here()

    def _clock(self) -> dict[str, Any]:
        now, worker = time.time(), f"{platform.node()}:{os.getpid()}"
        return {"seconds": now - self.started, "began": self.began, "ended": now, "worker": worker}

    def _advance(self) -> Report:
        job = self.job
        if self.run is None:
            self.started = time.time()
            # Frees the last model, whose modules refer to each other. Freezing spares later
            # collections a walk through all that the imports made.
            gc.collect()
            if not gc.get_freeze_count():
                gc.freeze()
            self.run = ShrinkingRun(self._with_local_copies(job.config), self.datasets[job.data_key])
        evaluation = self.run.advance(self._on_step)
        trainer = self.run.trainer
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
        could_win = (
            job.merit_to_beat is None or merit(trainer.best.metrics, trainer.metric) > job.merit_to_beat
        )
        return Report(evaluation, True, facts, files=model_files(trainer) if could_win else {})
