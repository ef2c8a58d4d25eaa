"""Gives a student the training rows, and any unlabelled ones, with a teacher's probabilities as their targets."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from cls_core.config.fields import Role
from cls_core.config.own_metric import is_own
from cls_core.config.schema import TextConfig
from cls_core.data.dataset import Dataset, Split
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.errors import InputError, listing
from cls_core.scoring.spelling import label_key
from cls_core.tasks.saved_model import WEIGHTS

# Soft targets bear a higher rate and more passes than labels do, since they leave less to overfit.
_STUDENT_SETTINGS = {"train.lr": 2e-4, "train.epochs": 6, "train.patience": None, "train.smooth": True}


def student_settings(teacher: Predictor) -> dict[str, Any]:
    """The teacher's way of reading and cutting the data, and rates that suit a small encoder."""
    config = teacher.config
    if not isinstance(config, TextConfig):
        raise InputError("Only a text model can be distilled. A graph model is small already.")
    keys = {*config.keys_with(Role.ROWS), "data.positive", "data.max_len", "data.truncation", "data.max_chunks"}
    keys -= set(config.keys_with(Role.DATA_PATH))
    # A function that a model folder names is never imported.
    keys |= set() if is_own(config.train.metric) else {"train.metric"}
    return {**{key: value for key, value in config.flat().items() if key in keys}, **_STUDENT_SETTINGS}


def taught(dataset: Dataset, teacher: Predictor) -> Dataset:
    problem, theirs = dataset.problem, list(map(label_key, teacher.problem.names))
    ours = list(map(label_key, problem.names))
    if problem.kind != teacher.problem.kind or sorted(ours) != sorted(theirs):
        differing = listing(sorted(set(ours) ^ set(theirs))) or f"{problem.kind} against {teacher.problem.kind}"
        raise InputError(
            f"The data's labels are not the teacher's ({differing}). Give the data that it was trained on."
        )
    order = list(map(theirs.index, ours)) or [0]

    if dataset.columns.attributes != teacher.columns.attributes:
        raise InputError(
            "The columns beside the text hold other values than the teacher's. Give the data that it was trained on."
        )

    def scores(texts: Any) -> np.ndarray:
        return teacher.scores(texts)[:, order]

    train = replace(dataset.train, soft=problem.soft_targets(scores(dataset.train.inputs)))
    extra = dataset.pool and dataset.pool.inputs.take(dataset.pool.open_to(train.groups))
    if not extra:
        return replace(dataset, train=train)
    found, groups = scores(extra), dataset.known.groups.max() + 1 + np.arange(len(extra))
    train = train.joined(
        Split(extra, problem.decide(found, teacher.calibration), groups, soft=problem.soft_targets(found))
    )
    return replace(dataset, train=train).with_notes([f"{len(extra):,} of the training rows are from the pool."])


def side_by_side(models: dict[str, Predictor], dataset: Dataset, metric: str) -> list[dict[str, Any]]:
    """Each model's score on the test rows that are new to all, its size, and its speed on the same texts."""
    rows = dataset.test or dataset.dev
    is_new = ~np.any([model.was_trained_on(rows.inputs) for model in models.values()], axis=0)
    scored, found = rows.take(np.flatnonzero(is_new)) if is_new.any() else rows, []
    for name, model in models.items():
        # The first batch sets up the kernels, which is no part of the speed.
        model.scores(scored.inputs.take([0]))
        started = time.perf_counter()
        scores = model.scores(scored.inputs)
        speed, said = len(scored) / (time.perf_counter() - started), model.problem.decide(scores, model.calibration)
        predicted = dataset.problem.encode(list(map(model.problem.spell, said)), str)
        predicted = predicted[:, : dataset.problem.outputs] if dataset.problem.takes_several else predicted
        score = dataset.problem.measure(predicted, scored.targets)[metric] if is_new.any() else None
        megabytes = (model.folder / WEIGHTS).stat().st_size / 1e6
        found.append(
            {"model": name, f"{'test' if dataset.test else 'dev'} {metric}": score, "MB": megabytes, "texts/s": speed}
        )
    return found
