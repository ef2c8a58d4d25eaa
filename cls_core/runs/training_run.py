"""One training from start to model folder, resumable from its last evaluation."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from cls_core.config.fields import Role
from cls_core.config.fitted import is_outdated, without_fitted
from cls_core.config.migrations import FORMAT_VERSION, former_defaults, request_version, upgrade_checkpoint
from cls_core.config.schema import DATA_PATH_KEYS, RunConfig
from cls_core.data.dataset import Dataset, describe_part
from cls_core.encoders.hub import with_encoder
from cls_core.models.folder import model_files
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.cli import progress_console, say
from cls_core.runtime.device import choose_device
from cls_core.runtime.display import Tabular
from cls_core.runtime.errors import InputError, WorkFailed, first_line, listing, reading
from cls_core.runtime.files import PARTIAL_SUFFIX, json_bytes, replacing, write_file
from cls_core.runtime.group import ALONE, Group
from cls_core.runtime.terminal import format_metrics
from cls_core.tasks.catalogue import prepare_dataset, read_dataset, with_default_metric
from cls_core.tasks.saved_model import is_model_folder, read_description, read_metrics, write_metrics
from cls_core.training.loop import Trainer
from cls_core.training.memory import ShrinkingRun
from cls_core.training.record import Evaluation

_REQUEST = "request.json"
_CHECKPOINT = "checkpoint.pt"
_LOCK = ".lock"
# Evaluations that come faster than this many checkpoint writes are not all saved.
_WORK_PER_CHECKPOINT = 10


@dataclass(frozen=True)
class Trained(Tabular):
    """What `train` returns. Its frame has a row for each evaluation."""

    folder: Path
    config: RunConfig
    # The content of metrics.json.
    metrics: dict[str, Any]

    def __repr__(self) -> str:
        return f"<Trained: {self._caption()}>"

    def _table(self) -> dict[str, Any]:
        rows = self.metrics["history"]
        return {
            "data": [{name: row[name] for name in ("epoch", "step", "train_loss")} | row["metrics"] for row in rows]
        }

    def score_lines(self) -> list[str]:
        splits, baselines = [s for s in ("dev", "test") if s in self.metrics], self.metrics.get("baseline", {})
        return [f"{split}: {format_metrics(self.metrics[split], baselines.get(split))}" for split in splits]

    def _caption(self) -> str:
        return ". ".join([f"The model is in {self.folder}", *self.score_lines()])


def prepared(config: RunConfig, keeps_path: bool = True) -> tuple[RunConfig, Dataset]:
    """The config with its encoder pinned, and its data. Data that came from memory has no path to keep."""
    choose_device(config.train.device)
    dataset = read_dataset(config)
    if config.fitted.asked and is_outdated(config, dataset.known.fingerprint):
        say(f"A search fitted {listing(list(config.fitted.asked))} to other rows or settings, so they are not used.")
        config = without_fitted(config)
        # The labels of a dev file count only where it is trained on.
        dataset = dataset if dataset.dev_is_held_out else read_dataset(config)
    config, dataset = with_default_metric(config, dataset)
    config = with_encoder(config, dataset.train.inputs)
    dataset = prepare_dataset(dataset, [config])
    say(dataset.describe())
    return config if keeps_path else config.replace({"data.path": None}), dataset


def _request(config: RunConfig, dataset: Dataset) -> dict[str, Any]:
    """What was asked for. Data counts by its content, so it may move."""
    settings = {key: value for key, value in config.flat().items() if key not in DATA_PATH_KEYS}
    return {**settings, **{describe_part(name): value for name, value in dataset.fingerprints.items()}}


def _earlier_request(out: Path) -> dict[str, Any]:
    with reading(out / _REQUEST):
        return json.loads((out / _REQUEST).read_bytes()) if (out / _REQUEST).is_file() else {}


def defaults_in(out: Path) -> dict[str, Any] | None:
    """The defaults under which the training in that folder began, so that its command still means the same."""
    earlier = _earlier_request(out)
    return former_defaults(earlier["task"], request_version(earlier)) if earlier else None


def _refuse_other_content(out: Path, request: dict[str, Any]) -> None:
    if earlier := _earlier_request(out):
        if changed := [key for key, value in request.items() if earlier.get(key, value) != value]:
            raise InputError(
                f"{out} holds another training, which differs in: {listing(changed)}. "
                "Choose another --out, or delete the folder."
            )
    elif out.exists() and (
        not out.is_dir() or any(p.name != _LOCK and p.suffix != PARTIAL_SUFFIX for p in out.iterdir())
    ):
        raise InputError(f"{out} already holds something else. Choose another --out; nothing was changed.")


@contextmanager
def _claim(out: Path, request: dict[str, Any]) -> Iterator[None]:
    _refuse_other_content(out, request)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / _LOCK)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another training is writing to {out}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {out} ({error.strerror}). Choose another --out.") from None
    try:
        _refuse_other_content(out, request)
        if not (out / _REQUEST).exists():
            write_file(out / _REQUEST, json_bytes({"format_version": FORMAT_VERSION, **request}))
        yield
    except BaseException:
        if not (out / _CHECKPOINT).exists() and not is_model_folder(out):
            # Nothing here is worth keeping, so the folder stays free for a corrected command.
            (out / _REQUEST).unlink(missing_ok=True)
        raise
    finally:
        lock.release()
        # Only now, since Windows deletes no open file.
        with suppress(OSError):
            (out / _LOCK).unlink()


def _save_checkpoint(run: ShrinkingRun, path: Path) -> None:
    trainer = run.trainer
    try:
        with replacing(path) as draft:
            torch.save({"config": trainer.config.flat(), "trainer": trainer.state_dict()}, draft)
    except RuntimeError as error:
        raise WorkFailed(f"Could not write {path} ({first_line(error)}). Free disk space and run it again.") from None


def start_or_resume(
    config: RunConfig, dataset: Dataset, checkpoint: Path | None, group: Group = ALONE
) -> tuple[ShrinkingRun, str]:
    """With a note on the checkpoint, if there is one."""
    if checkpoint is None or not checkpoint.exists():
        return ShrinkingRun(config, dataset, group=group), ""
    if not (saved := upgrade_checkpoint(torch.load(checkpoint, map_location="cpu", weights_only=True))):
        note = "The checkpoint is from an earlier release, so the training starts again."
        return ShrinkingRun(config, dataset, group=group), note
    resolved = {key: saved["config"][key] for key in config.keys_with(Role.RESOLVED)}
    # A member's device and threads are its share of the machine, however the training began.
    own = {"train.device": config.train.device, "train.threads": config.train.threads} if group.size > 1 else {}
    run = ShrinkingRun(config.replace({**resolved, **own}), dataset, saved["trainer"], group=group)
    return run, f"Resuming from step {run.trainer.step:,}."


def _describe(evaluation: Evaluation, trainer: Trainer) -> str:
    line = f"epoch {evaluation.epoch:.3g}, step {evaluation.step:,}: train loss {evaluation.train_loss:.4f}"
    line = line if trainer.config.takes_steps else "head fitted"
    if not evaluation.metrics:
        return line
    best = " (best)" if trainer.best is evaluation and not trainer.goal.keeps_last else ""
    return f"{line}, dev {trainer.goal.metric} {evaluation.metrics[trainer.goal.metric]:.4f}{best}"


def advancing(
    run: ShrinkingRun, checkpoint: Path | None, on_step: Callable[[Trainer], None] | None = None
) -> Iterator[str]:
    """Trains to the end, and gives the lines that tell how it goes."""
    next_checkpoint = 0.0
    while True:
        asked = run.config
        evaluation = run.advance(on_step)
        if run.config is not asked:
            yield f"Out of memory: started again with batches of {run.config.train.batch_size}."
        if checkpoint and run.has_stepped and not run.trainer.done and (started := time.monotonic()) >= next_checkpoint:
            _save_checkpoint(run, checkpoint)
            next_checkpoint = started + (time.monotonic() - started) * _WORK_PER_CHECKPOINT
        yield _describe(evaluation, run.trainer)
        if run.trainer.done:
            return


def fit(config: RunConfig, dataset: Dataset, checkpoint: Path | None = None) -> Trainer:
    console, (run, note) = progress_console(), start_or_resume(config, dataset, checkpoint)
    if note:
        console.print(note)
    columns = (TextColumn("training"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("training", total=None)
        for line in advancing(run, checkpoint, lambda t: progress.update(bar, completed=t.step, total=t.last_step)):
            console.print(line)
    return run.trainer


def _train_here(config: RunConfig, dataset: Dataset, checkpoint: Path) -> dict[str, bytes]:
    return model_files(fit(config, dataset, checkpoint), config)


def run_training(
    config: RunConfig,
    dataset: Dataset,
    out: Path,
    train: Callable[[RunConfig, Dataset, Path], dict[str, bytes]] = _train_here,
) -> Trained:
    """Asked again for a training that `out` already holds, it returns that one.

    `train` is given the checkpoint's path too, and returns the model's files.
    """
    with _claim(out, _request(config, dataset)):
        if not is_model_folder(out):
            for name, content in train(config, dataset, out / _CHECKPOINT).items():
                write_file(out / name, content)
        (out / _CHECKPOINT).unlink(missing_ok=True)
        metrics = read_metrics(out)
        if dataset.test and "test" not in metrics:
            # Scored through the saved folder, so the figure is the one that `evaluate` gives.
            outcomes = Predictor(out, device=config.train.device).outcomes(dataset.test, dataset.problem)
            metrics["test"] = dataset.problem.score(outcomes, dataset.test.targets)
            metrics.setdefault("baseline", {})["test"] = dataset.problem.baseline(dataset.test.targets)
            write_metrics(out, metrics)
    return Trained(out, read_description(out).config, metrics)
