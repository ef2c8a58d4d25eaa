"""Trains one of a study's trials again, and logs that under the trial."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cls_core.config.files import apply_overrides, flatten, parse_config
from cls_core.config.schema import RunConfig
from cls_core.models import folder as model_folder
from cls_core.models.training_run import Trained, run_training
from cls_core.runtime.cli import say
from cls_core.runtime.device import choose_device
from cls_core.runtime.errors import InputError
from cls_core.runtime.files import digest, json_bytes, write_file
from cls_core.tasks.interface import prepare_dataset, read_dataset
from cls_core.training.record import Evaluation
from tune.study.record import STUDIES, Study, study_lock
from tune.study.runs import Run
from tune.study.weights import Weights
from tune.tracking.session import tracking
from tune.tracking.tracked_runs import TrackedRun, as_params, curves, prefixed, retrain_record


@dataclass(frozen=True)
class Retrained:
    trial: Run
    # One for each seed.
    models: list[Trained]
    # Whether the new dev scores are on the rows that the trial was scored on.
    same_dev: bool


def _choose_trial(study: Study, number: int | None) -> Run:
    trial = study.leader() if number is None else study.trials.get(number)
    if trial is None:
        problem = "has no complete trial yet" if number is None else f"has no trial {number}"
        raise InputError(f"The study {study.name} {problem}. See: python -m tune.results {study.name}")
    return trial


def _folding_dev(study: Study, trial: Run) -> dict[str, Any]:
    """With no dev set left to choose on, the trial's schedule, best step and calibration are reused."""
    weights = Weights(study)
    if trial.best is None or not weights.has(trial):
        raise InputError(f"--fold-dev needs the model of trial {trial.number}, which was not kept. Leave out --trial.")
    description = model_folder.read_description(weights.folder(trial))
    settings: dict[str, Any] = {
        "data.fold_dev": True,
        "train.max_steps": trial.best.total_steps,
        "train.stop_step": trial.best.step,
    }
    settings["train.temperature"] = description.calibration.temperature
    if description.labels.problem == "multi_label":
        settings["train.threshold"] = description.calibration.threshold
    return settings


def _config(
    study: Study, trial: Run, overrides: Mapping[str, Any], data: str | Path | None, fold_dev: bool
) -> RunConfig:
    changes = flatten(overrides)
    settings = {**trial.config.flat(), **(_folding_dev(study, trial) if fold_dev else {})}
    if changes.keys() & {"train.epochs", "train.max_steps"}:
        # A new length must not be overruled by the old one.
        settings.update({"train.max_steps": None, "train.stop_step": None})
    return parse_config(apply_overrides(settings, changes, data), "--set")


def _record(study: Study, trial: Run, trained: Trained, started: float) -> None:
    """Kept with the study, so that MLflow gets it even if it is down now."""
    key = f"retrain-{digest([str(trained.folder.resolve()), trained.config.flat()])}"
    if retrain_record(study, key).exists():
        return
    metric, found, ended = str(trained.config.train.metric), trained.metrics, time.time()
    metrics = [("seconds", ended - started, 0), ("examples_per_second", found["examples_per_second"], 0)]
    metrics += [("score", found["dev"][metric], 0)] if "dev" in found else []
    metrics += prefixed("dev", found.get("dev")) + prefixed("test", found.get("test"))
    metrics += curves([Evaluation(**evaluation) for evaluation in found["history"]], metric)
    tags = {"study": study.name, "kind": "retrain", "retrains_trial": str(trial.number), "folder": str(trained.folder)}
    name, params = (f"retrain {trial.name}, seed {trained.config.train.seed}", as_params(trained.config.effective()))
    run = TrackedRun(key, trial.name, name, "complete", started, ended, params, tags, metrics)
    write_file(retrain_record(study, key), json_bytes(asdict(run)))


def retrain_trial(
    name: str,
    number: int | None,
    out: str | Path | None,
    overrides: Mapping[str, Any],
    data: str | Path | None,
    seeds: int,
    fold_dev: bool,
) -> Retrained:
    study = Study(name)
    trial = _choose_trial(study, number)
    config = _config(study, trial, overrides, data, fold_dev)
    choose_device(config.train.device)
    dataset = prepare_dataset(read_dataset(config), [config])
    say("\n".join([f"Data: {dataset.summary()}.", *dataset.notes]))
    default = (
        STUDIES
        / name
        / "retrained"
        / f"trial-{trial.number}-{digest([config.flat(), dataset.fingerprints, seeds])[:6]}"
    )
    root, models = Path(out or default), []
    for seed in range(config.train.seed, config.train.seed + seeds):
        started = time.time()
        folder = root / f"seed-{seed}" if seeds > 1 else root
        models.append(run_training(config.replace({"train.seed": seed % 2**32}), dataset, folder))
        _record(study, trial, models[-1], started)
    try:
        with study_lock(name), tracking(Study(name)):
            pass  # leaving the block sends whatever MLflow lacks
    except InputError:
        say(f"The search {name} is running, and will log this to MLflow when it ends.")
    return Retrained(trial, models, dataset.dev.fingerprint in study.definition["data"]["dev"])
