"""Gives a student the training rows, and any unlabelled ones, with a teacher's probabilities as their targets."""

from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.fields import Role
from cls_core.config.own_metric import is_own
from cls_core.config.schema import TextConfig
from cls_core.data.dataset import BLOCK_ROWS, Columns, Dataset, Split
from cls_core.data.near_duplicates import first_equal
from cls_core.data.reading import Source, read_texts
from cls_core.data.texts import Texts
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.errors import InputError, listing
from cls_core.scoring.spelling import label_key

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


def _unlabelled_texts(path: str | Path, teacher: Predictor, dataset: Dataset) -> Texts:
    """Each once, and none that the labelled data holds: a dev or test text must not be trained on."""
    source = Source(path, dataset.columns, Columns(), None, dataset.problem, teacher.config.data)
    blocks = list(read_texts(source, BLOCK_ROWS))
    texts = Texts(tuple([t for block in blocks for t in block.columns[i]] for i in range(len(blocks[0].columns))))
    labelled = reduce(Split.joined, filter(None, [dataset.known, dataset.test])).inputs
    assert isinstance(labelled, Texts)
    first = first_equal([*labelled.keys(), *texts.keys()])[len(labelled) :] - len(labelled)
    return texts.take(
        [row for row in np.flatnonzero(first == np.arange(len(texts))).tolist() if not texts.is_blank(row)]
    )


def taught(dataset: Dataset, teacher: Predictor, unlabelled: str | Path | None) -> Dataset:
    problem, theirs = dataset.problem, list(map(label_key, teacher.problem.names))
    ours = list(map(label_key, problem.names))
    if problem.kind != teacher.problem.kind or sorted(ours) != sorted(theirs):
        differing = listing(sorted(set(ours) ^ set(theirs))) or f"{problem.kind} against {teacher.problem.kind}"
        raise InputError(
            f"The data's labels are not the teacher's ({differing}). Give the data that it was trained on."
        )
    order = list(map(theirs.index, ours)) or [0]

    def scores(texts: Any) -> np.ndarray:
        return teacher.scores(texts)[:, order]

    train = replace(dataset.train, soft=problem.soft_targets(scores(dataset.train.inputs)))
    extra = _unlabelled_texts(unlabelled, teacher, dataset) if unlabelled else None
    if not extra:
        return replace(dataset, train=train)
    found, groups = scores(extra), dataset.known.groups.max() + 1 + np.arange(len(extra))
    train = train.joined(
        Split(extra, problem.decide(found, teacher.calibration), groups, soft=problem.soft_targets(found))
    )
    return replace(dataset, train=train).with_notes([f"{len(extra):,} of the training rows are new unlabelled texts."])
