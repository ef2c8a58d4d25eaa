import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax
from sklearn import metrics as reference

from cls_core.config.sections import Train
from cls_core.scoring.multi_label import MultiLabel
from cls_core.scoring.problem import UNCALIBRATED
from cls_core.scoring.regression import Regression
from cls_core.scoring.single_label import SingleLabel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
seeds = st.integers(0, 10_000).map(np.random.default_rng)
CLASSES = SingleLabel(list("abcde"))
TAGS = MultiLabel(list("abcde"))


@given(seeds)
def test_single_label_metrics_match_scikit_learn(random):
    true, said = random.integers(4, size=25), random.integers(1, 5, size=25)
    assert CLASSES.measure(said, true) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(true, said),
            "macro_f1": reference.f1_score(true, said, average="macro"),
            "micro_f1": reference.f1_score(true, said, average="micro"),
            "kappa": reference.cohen_kappa_score(true, said),
            "mcc": reference.matthews_corrcoef(true, said),
        }
    )
    table = [[row[name] for name in ("precision", "recall", "f1", "support")] for row in CLASSES.per_class(said, true)]
    np.testing.assert_allclose(
        np.transpose(table), reference.precision_recall_fscore_support(true, said, labels=range(5))
    )
    matrix = reference.confusion_matrix(true, said, labels=range(5))
    cells = {(cell["true"], cell["predicted"]): cell["count"] for cell in CLASSES.confusions(said, true)}
    assert cells == {("abcde"[row], "abcde"[column]): matrix[row, column] for row, column in np.argwhere(matrix)}


@given(seeds)
def test_multi_label_and_regression_metrics_match_their_references(random):
    # Some labels are in neither.
    true, said = random.random((2, 30, 5)) < random.choice([0, 0.05, 0.4], size=5)
    found = TAGS.measure(said, true)
    assert found["accuracy"] == reference.accuracy_score(true, said)
    for average in ("micro", "macro"):
        assert found[f"{average}_f1"] == pytest.approx(reference.f1_score(true, said, average=average, zero_division=0))
    true, said = random.normal(size=(2, 30)).round(1)
    assert Regression().measure(said, true) == pytest.approx(
        {
            "pearson": stats.pearsonr(true, said)[0],
            "spearman": stats.spearmanr(true, said)[0],
            "mse": reference.mean_squared_error(true, said),
        }
    )


def test_the_temperature_undoes_overconfidence():
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(4000, 5))
    targets = (softmax(logits, axis=1).cumsum(axis=1) > random.random((4000, 1))).argmax(axis=1)
    assert CLASSES.calibrate(3 * logits, targets, Train()).temperature == pytest.approx(3, rel=0.06)


def test_the_threshold_is_chosen_on_dev():
    targets = np.random.default_rng(0).random((200, 5)) < 0.3
    logits = np.where(targets, -0.8, -3.0)
    calibration = TAGS.calibrate(logits, targets, Train(temperature=1))
    assert calibration.threshold < 0.5 and np.array_equal(TAGS.judge(logits, targets, calibration).predicted, targets)


@given(seeds)
def test_a_label_that_training_lacked_is_a_mistake(random):
    true, said = random.integers(7, size=25), random.integers(5, size=25)
    assert CLASSES.measure(said, true)["macro_f1"] == pytest.approx(reference.f1_score(true, said, average="macro"))
    true, said = random.random((2, 30, 6)) < 0.4
    said[:, 5] = False
    found = TAGS.measure(said[:, :5], true)
    assert found["accuracy"] == reference.accuracy_score(true, said)
    assert found["micro_f1"] == pytest.approx(reference.f1_score(true, said, average="micro"))


@given(seeds)
def test_the_loss_and_the_smooth_score_match_scikit_learn(random):
    logits, true = random.normal(size=(25, 5)), random.integers(5, size=25)
    outcomes, chances = CLASSES.judge(logits, true, UNCALIBRATED), softmax(logits, axis=1)
    assert outcomes.losses.mean() == pytest.approx(reference.log_loss(true, chances, labels=range(5)))
    assert outcomes.brier_scores.mean() == pytest.approx(
        1 - reference.brier_score_loss(true, chances, labels=range(5)) / 2
    )
