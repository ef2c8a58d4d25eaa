"""Trains one of a study's trials again, and logs that under the trial."""

import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cls_core.config.fields import Role
from cls_core.config.files import apply_overrides, flatten, parse_config, with_defaults
from cls_core.config.schema import RunConfig
from cls_core.data.frames import kept_under
from cls_core.runs.training_run import Trained, defaults_in, prepared, run_training
from cls_core.runtime.cli import say
from cls_core.runtime.errors import InputError
from cls_core.runtime.files import digest, json_bytes, write_file
from cls_core.tasks.catalogue import read_dataset
from cls_core.tasks.saved_model import read_description
from cls_core.training.record import Evaluation
from tune import delivery
from tune.execution.shared_training import device_count, train_shared
from tune.study.recipes import ALL_ROWS, on_all_rows
from tune.study.record import KEPT_DATA, STUDIES, Study, study_lock
from tune.study.runs import Run, State
from tune.tracking.session import tracking
from tune.tracking.tracked_runs import TrackedRun, as_params, curves, prefixed, retrain_record


@dataclass(frozen=True)
class Retrained:
    """What `retrain` returns."""

    trial: Run
    # One for each seed.
    models: list[Trained]
    # Whether the new dev scores are on the rows that the trial was scored on.
    same_dev: bool

    def __repr__(self) -> str:
        return f"<Retrained {self.trial.name}: {', '.join(str(model.folder) for model in self.models)}>"


def _choose_trial(study: Study, number: int | None) -> Run:
    trial = delivery.winner(study) if number is None else study.runs.get(f"trial {number}")
    if trial is None:
        problem = "has no complete trial yet" if number is None else f"has no trial {number}"
        raise InputError(f"The study {study.name} {problem}. See: clstune results {study.name}")
    return trial


def _recipe(study: Study, trial: Run, is_unchanged: bool, fold_dev: bool, exact: bool) -> RunConfig:
    """The winner as it was delivered, unless something is changed: then dev stays out, to judge the change."""
    run = (delivery.delivered(study) if is_unchanged and trial is delivery.winner(study) else None) or trial
    config = run.exact_config if exact else run.config.replace(ALL_ROWS)
    if not fold_dev or config.data.fold_dev:
        return config
    if trial.state is not State.COMPLETE:
        raise InputError(f"--fold-dev needs a complete trial's best epoch and calibration, and {trial.name} has none.")
    final = trial.base.replace(on_all_rows(trial, study, read_dataset(config.replace(ALL_ROWS)), with_dev=True))
    return final.replace(config.values_with(Role.RESOLVED))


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
    tags = {"study": study.name, "kind": "retrain", "retrains_trial": trial.label, "folder": str(trained.folder)}
    name = f"retrain {trial.name}, seed {trained.config.train.seed}"
    params = as_params(read_description(trained.folder).exact_config.effective())
    run = TrackedRun(key, trial.name, name, "complete", started, ended, params, tags, metrics)
    write_file(retrain_record(study, key), json_bytes(asdict(run)))


def _without_test(study: Study) -> str:
    base = study.definition.base
    where = base.get("data.test") or f"the test file in {base['data.path']}"
    return (
        "The new data has no test split, and the study's belongs to the old data, so nothing is scored on test. "
        f"To keep it, set data.test to {where}: its texts then stay out of training."
    )


def retrain_trial(
    name: str,
    number: int | None,
    out: Any,
    overrides: Any,
    data: Any,
    seeds: int,
    fold_dev: bool,
    exact: bool,
    devices: int | None,
) -> Retrained:
    trial = _choose_trial(study := Study(name), number)
    recipe = _recipe(study, trial, not overrides and data is None, fold_dev, exact)
    changes = {**({"data.fold_dev": True} if fold_dev else {}), **flatten(overrides)}
    settings = apply_overrides(recipe.flat(), changes, kept_under(KEPT_DATA, data))
    first = out and Path(out, f"seed-{changes.get('train.seed', recipe.train.seed)}" if seeds > 1 else "")
    config, dataset = prepared(parse_config(with_defaults(settings, defaults_in(first) if first else None), "--set"))
    if not dataset.test and "None" not in study.definition.data["test"]:
        say(_without_test(study))
    identity = digest([config.flat(), dataset.fingerprints, seeds])[:6]
    root, models = Path(out or STUDIES / name / "retrained" / f"{trial.file_stem}-{identity}"), []
    count = device_count(config, dataset, devices or (1 if exact else None))
    how = [partial(train_shared, count)] if count > 1 else []
    for seed in range(config.train.seed, config.train.seed + seeds):
        started = time.time()
        folder = root / f"seed-{seed}" if seeds > 1 else root
        models.append(run_training(config.replace({"train.seed": seed % 2**32}), dataset, folder, *how))
        _record(study, trial, models[-1], started)
    try:
        with study_lock(name), tracking(Study(name)):
            pass  # leaving the block sends whatever MLflow lacks
    except InputError:
        say(f"The search {name} is running, and will log this to MLflow when it ends.")
    # The study knows the digest of all dev rows, and not that of its sample.
    same_rows = data is None if config.data.sample_rows else dataset.dev.fingerprint in study.definition.data["dev"]
    return Retrained(trial, models, same_rows and config.data.sample_rows == trial.config.data.sample_rows)
