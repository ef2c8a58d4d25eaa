"""How a candidate is trained again where there is no dev set to pick its weights and calibrate them."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import median

from cls_core.config.fitted import marked_as_fitted
from cls_core.config.migrations import FITTED_KEYS
from cls_core.scoring.problem import UNCALIBRATED, Calibration
from tune.study.runs import Run
from tune.study.space import Point


def without_dev(candidate: Run) -> Point:
    """Its settings, ending at the epoch that was its best. Epochs, unlike steps, suit any number of rows."""
    best = candidate.best
    ended_early = best is not None and best.step < best.total_steps
    stop = {"train.stop_epoch": round(best.epoch, 6), "train.stop_step": None} if best and ended_early else {}
    return {**candidate.settings, **stop}


def on_all_rows(candidate: Run, calibrations: Sequence[Calibration], growth: float, rows: str | None) -> Point:
    """`calibrations` were fitted on the rows that its runs held out. `growth` is all rows over the train rows."""
    config, point = candidate.config, {**without_dev(candidate), "data.fold_dev": True}
    if config.train.max_steps:
        point["train.max_steps"] = round(config.train.max_steps * growth)
    # A kernel head on a frozen encoder calibrates itself, by leave-one-out.
    if config.takes_steps or not config.has_kernel_head:
        for name, neutral in asdict(UNCALIBRATED).items():
            fitted = round(median([getattr(found, name) for found in calibrations] or [neutral]), 4)
            point.update({} if fitted == neutral else {f"train.{name}": fitted})
    settings = candidate.settings
    fitted = {key: value for key, value in point.items() if key not in settings or key in FITTED_KEYS}
    return {**settings, **marked_as_fitted(config.replace({"data.sample_rows": None}), fitted, rows or "")}
