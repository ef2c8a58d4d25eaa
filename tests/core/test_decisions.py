"""The offsets that turn probabilities into the labels that suit the metric."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sentence_transformers import SentenceTransformer

import cls_core
from cls_core.config.sections import Train
from cls_core.data.texts import Texts
from cls_core.estimator import TextClassifier
from cls_core.export import export_hf, export_onnx
from cls_core.exports.onnx_running import Session
from cls_core.scoring.further_metrics import scored_by
from cls_core.scoring.multi_label import MultiLabel
from cls_core.scoring.problem import Calibration
from cls_core.scoring.single_label import SingleLabel
from cls_core.train import train
from tests.tiny import TOPICS, sentence

NAMES = {"names": list("abcd"), "positions": {name: index for index, name in enumerate("abcd")}}
CLASSES, TAGS = SingleLabel(**NAMES), MultiLabel(**NAMES)


def skewed(problem, rows, seed):
    """Calibrated logits of a mediocre model, on classes of which some are rare."""
    chance = np.random.default_rng(seed)
    logits = chance.normal(size=(rows, 4)) + np.array([1.5, 0, -1.5, -3])
    if problem.takes_several:
        return logits - 1, chance.random((rows, 4)) < expit(logits - 1)
    return logits, (softmax(logits, axis=1).cumsum(axis=1) > chance.random((rows, 1))).argmax(axis=1)


def missed_rare_rows(true, predicted):
    return -sum((9 if t == "c" else 1) * (t != p) for t, p in zip(true, predicted, strict=True)) / len(true)


@pytest.mark.parametrize(
    ("problem", "metric"),
    [(CLASSES, "macro_f1"), (CLASSES, "kappa"), (CLASSES, f"{__name__}:missed_rare_rows"), (TAGS, "macro_f1")],
)
def test_offsets_gain_on_fresh_rows_and_leave_the_probabilities(problem, metric):
    problem, (logits, targets) = scored_by(problem, metric), skewed(problem, 20_000, 1)
    fitted, plain = (
        problem.score(problem.judge(logits, targets, problem.calibrate(*skewed(problem, 600, 0), settings)), targets)
        for settings in (Train(metric=metric), Train(metric=metric, offsets={}))
    )
    assert fitted[metric] > plain[metric] + 0.015 and fitted["loss"] == plain["loss"]


@pytest.mark.parametrize(
    ("problem", "settings"),
    [
        (CLASSES, {}),
        (CLASSES, {"metric": "loss"}),
        (CLASSES, {"metric": "roc_auc"}),
        (TAGS, {}),
        (TAGS, {"metric": "macro_f1", "threshold": 0.4}),
    ],
)
def test_no_offsets_are_fitted_where_they_cannot_help_or_would_overrule_the_user(problem, settings):
    problem = scored_by(problem, settings.get("metric"))
    assert not problem.calibrate(*skewed(problem, 300, 0), Train(**settings)).offsets


def test_the_threshold_goes_as_low_as_the_labels_need():
    targets = np.random.default_rng(0).random((200, 4)) < 0.3
    logits = np.where(targets, -4.0, -6.0)
    calibration = TAGS.calibrate(logits, targets, Train(temperature=1))
    assert np.array_equal(TAGS.judge(logits, targets, calibration).predicted, targets)


@given(st.integers(0, 10_000).map(np.random.default_rng), st.sampled_from([CLASSES, TAGS]))
def test_shifting_the_scores_equals_shifting_the_logits(chance, problem):
    logits, calibration = 3 * chance.normal(size=(9, 4)), Calibration(1, 0.3, chance.normal(size=4).tolist())
    scores, moved = (problem.scores(values, calibration) for values in (logits, logits + calibration.offsets))
    np.testing.assert_allclose(problem.shifted(scores, calibration.offsets), moved)
    assert np.array_equal(problem.decide(scores, calibration), problem.decide(moved, replace(calibration, offsets=[])))
    np.testing.assert_allclose(
        problem.certainty(torch.from_numpy(scores), calibration), problem.certainty(scores, calibration)
    )


def test_the_smooth_score_does_not_reward_a_lean_that_offsets_undo():
    logits, targets = skewed(CLASSES, 5000, 0)
    smooth = [
        CLASSES.judge(z, targets, CLASSES.calibrate(z, targets, Train(metric="macro_f1", temperature=1)), "macro_f1")
        for z in (logits, logits + np.array([-1.5, 0, 1.5, 3]))
    ]
    assert smooth[0].brier_scores.mean() == pytest.approx(smooth[1].brier_scores.mean(), abs=0.002)


@pytest.mark.parametrize("kind", ["single_label", "multi_label"])
def test_every_runtime_gives_the_labels_of_the_offsets(text_run, texts, kind):
    pytest.importorskip("onnxruntime")
    favoured, chance = next(iter(TOPICS)), random.Random(0)
    train(data=texts(kind), overrides={**text_run, "train.offsets": {favoured: 2}, "train.temperature": 3})
    model, inputs = cls_core.load("model"), [sentence(chance, [chance.choice(list(TOPICS))]) for _ in range(60)]
    predictions, problem = model.predict(inputs, top_k=2), model.problem
    labels, without = [row["label"] for row in predictions], replace(model.calibration, offsets=[])

    def spelled(scores):
        return [problem.spell(decision) for decision in problem.decide(scores, without)]

    assert spelled(model.scores(Texts((inputs,)))) != labels
    exported = cls_core.load_onnx(export_onnx("model", "onnx")).predict(inputs)
    for ours, theirs in zip(predictions, exported, strict=True):
        assert (ours["label"], ours["score"]) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-3))
    assert spelled(Session(Path("onnx/model.onnx")).run(Texts((inputs,)))[0]) == labels
    assert json.loads(Path("onnx/labels.json").read_text())["offsets"][problem.names.index(favoured)] == 2
    logits = SentenceTransformer(str(export_hf("model", "hf"))).encode(inputs)
    assert spelled(problem.scores(logits, Calibration(1, 0.5))) == labels


def test_the_scikit_learn_classifier_decides_by_the_offsets(text_run, texts):
    rows, favoured = pd.read_csv(texts("single_label") / "train.csv"), next(iter(TOPICS))
    settings = {key: value for key, value in text_run.items() if key != "data.path"}
    classifier = TextClassifier(overrides={**settings, "train.offsets": {favoured: 30}}).fit(rows.text, rows.label)
    assert (
        set(classifier.predict(rows.text)) == {favoured} and len(set(classifier.predict_proba(rows.text).argmax(1))) > 1
    )


def test_an_offset_for_a_class_that_does_not_exist_is_refused(text_run):
    with pytest.raises(cls_core.InputError, match=r"train\.offsets: the training data has no class 'nope'"):
        train(overrides={**text_run, "train.offsets": {"nope": 1}})
