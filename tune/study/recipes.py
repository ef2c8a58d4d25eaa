"""How a candidate is trained again on other rows, where there may be no dev set to pick its weights."""

import numpy as np

from cls_core.config.fitted import marked_as_fitted
from cls_core.data.dataset import Dataset
from cls_core.data.splitting import Partition
from cls_core.scoring.problem import UNCALIBRATED, Problem
from tune.study.record import Study
from tune.study.runs import Run
from tune.study.space import Point

ALL_ROWS = {"data.sample_rows": None, "data.sample_dev_rows": None}
# The rates have then fallen far enough for dev to judge the model, and are still high enough to learn its rows.
_DEV_JOINS_AFTER = 0.8


def at_best_epoch(candidate: Run) -> Point:
    """The settings that end it at the epoch that was its best. Epochs, unlike steps, suit any number of rows."""
    best = candidate.best
    return {"train.stop_epoch": round(best.epoch, 6), "train.stop_step": None} if best and best.progress < 1 else {}


def _calibration(candidate: Run, study: Study, problem: Problem) -> Point:
    """The median over its own run and those that trained it again."""
    runs = [run for run in study.runs.values() if candidate.name in (run.name, run.repeats) and run.best]
    found = [run.outcome.calibration for run in runs if run.outcome and run.outcome.calibration]
    values = [[one.temperature, one.threshold, *one.offsets] for one in found or [UNCALIBRATED]]
    temperature, threshold, *offsets = np.median(values, axis=0).round(4).tolist()
    medians = {"temperature": temperature, "threshold": threshold}
    fitted = {f"train.{name}": value for name, value in medians.items() if value != getattr(UNCALIBRATED, name)}
    return {**fitted, "train.offsets": dict(zip(map(str, problem.names), offsets, strict=True))} if offsets else fitted


def on_all_rows(candidate: Run, study: Study, dataset: Dataset, with_dev: bool, schedule: Point | None = None) -> Point:
    """Its point for all train rows of the `dataset` and, `with_dev`, the dev rows too.

    `schedule` holds settings that replace its own number of steps.
    """
    config, is_sample = candidate.config, candidate.config.data.sample_rows is not None
    point = {**candidate.settings, **(ALL_ROWS if is_sample else {})}
    if not config.takes_steps and config.has_kernel_head and not is_sample and not config.pool_rows:
        # It calibrates itself, by leave-one-out.
        return {**point, "data.fold_dev": with_dev}
    growth = len(Partition.of(dataset, with_dev and not is_sample).trained) / (candidate.rows or len(dataset.train))
    limits = {key: config.flat()[key] for key in ("train.max_steps", "train.stop_step")}
    fitted = {key: round(steps * growth) for key, steps in limits.items() if steps} | (schedule or {})
    if with_dev and is_sample:
        # What was fitted to a model of a sample would not suit one of all rows.
        fitted.update({"data.fold_dev": True, "data.fold_dev_after": _DEV_JOINS_AFTER})
    elif with_dev:
        fitted.update(
            {**at_best_epoch(candidate), **_calibration(candidate, study, dataset.problem), "data.fold_dev": True}
        )
    return {**point, **marked_as_fitted(candidate.base.replace(point), fitted, dataset.known.fingerprint)}
