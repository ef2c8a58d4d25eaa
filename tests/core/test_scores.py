import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax
from sklearn import metrics as reference

from cls_core.config.schema import Train
from cls_core.scoring import metrics
from cls_core.scoring.decisions import calibrate, decide
from cls_core.scoring.problem import Labels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
seeds = st.integers(0, 10_000).map(np.random.default_rng)
CLASSES = Labels("single_label", list("abcde"))
TAGS = Labels("multi_label", list("abcde"))


@given(seeds)
def test_single_label_metrics_match_scikit_learn(random):
    true, said = random.integers(4, size=25), random.integers(1, 5, size=25)
    assert metrics.decision_metrics(said, true, CLASSES) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(true, said),
            "macro_f1": reference.f1_score(true, said, average="macro"),
            "micro_f1": reference.f1_score(true, said, average="micro"),
            "kappa": reference.cohen_kappa_score(true, said),
            "mcc": reference.matthews_corrcoef(true, said),
        }
    )
    table = [
        [row[name] for name in ("precision", "recall", "f1", "support")]
        for row in metrics.per_class(said, true, CLASSES)
    ]
    np.testing.assert_allclose(
        np.transpose(table), reference.precision_recall_fscore_support(true, said, labels=range(5))
    )
    matrix = reference.confusion_matrix(true, said, labels=range(5))
    cells = {(cell["true"], cell["predicted"]): cell["count"] for cell in metrics.confusions(said, true, CLASSES)}
    assert cells == {("abcde"[row], "abcde"[column]): matrix[row, column] for row, column in np.argwhere(matrix)}


@given(seeds)
def test_multi_label_and_regression_metrics_match_their_references(random):
    true, said = random.random((2, 30, 5)) < 0.4
    found = metrics.decision_metrics(said, true, TAGS)
    assert found["accuracy"] == reference.accuracy_score(true, said)
    for average in ("micro", "macro"):
        assert found[f"{average}_f1"] == pytest.approx(reference.f1_score(true, said, average=average))
    true, said = random.normal(size=(2, 30)).round(1)
    assert metrics.decision_metrics(said, true, Labels("regression")) == pytest.approx(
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
    assert calibrate(3 * logits, targets, CLASSES, Train()).temperature == pytest.approx(3, rel=0.06)


def test_the_threshold_is_chosen_on_dev():
    targets = np.random.default_rng(0).random((200, 5)) < 0.3
    logits = np.where(targets, -0.8, -3.0)
    calibration = calibrate(logits, targets, TAGS, Train(temperature=1))
    assert calibration.threshold < 0.5 and np.array_equal(decide(logits, TAGS, calibration), targets)
