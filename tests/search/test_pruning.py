import pytest
from hypothesis import given
from hypothesis import strategies as st

from cls_core.training.record import Evaluation, Goal
from tune.stages.pruning import may_be_judged, progress_curve, should_prune


def history(scores, epochs, metric="accuracy", warm_epochs=0, loss=1.0):
    return [
        Evaluation(epoch, epochs, epoch, 0, {"loss": loss, metric: score}, epoch <= warm_epochs)
        for epoch, score in enumerate(scores, start=1)
    ]


ACCURACY = Goal("accuracy")
RIVALS = [progress_curve(history([n / 10 for n in range(1, 11)], 10), ACCURACY)] * 3


@pytest.mark.parametrize(("score", "pruned"), [(0.45, True), (0.55, False)])
def test_trials_are_compared_at_equal_fractions(score, pruned):
    # One epoch of two meets the rivals' fifth of ten.
    assert should_prune("halving", history([score], 2), ACCURACY, RIVALS) == pruned


def test_nothing_is_judged_during_warm_up_but_right_after():
    verdicts = [should_prune("halving", history([0] * n, 10, warm_epochs=3), ACCURACY, RIVALS) for n in range(1, 5)]
    assert verdicts == [False, False, False, True]


def test_a_lower_loss_is_better():
    rivals = [progress_curve(history([1.0], 5, "loss"), Goal("loss"))] * 2
    assert [should_prune("halving", history([loss], 5, "loss"), Goal("loss"), rivals) for loss in (0.5, 2)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("pruner", "first"), [("halving", 2), ("median", 4), ("none", None)])
def test_when_each_pruner_first_judges(pruner, first):
    assert (
        next((n for n in range(1, 11) if should_prune(pruner, history([0] * n, 10), ACCURACY, RIVALS)), None) == first
    )
    assert not should_prune(pruner, history([0] * 2, 5), ACCURACY, [])


def test_the_best_quarter_passes_the_first_rung():
    rivals = [progress_curve(history([score], 5), ACCURACY) for score in range(7)]
    passed = [rank for rank in range(8) if not should_prune("halving", history([6.5 - rank], 5), ACCURACY, rivals)]
    assert passed == [0, 1]


def test_an_equal_score_needs_a_clearly_lower_loss():
    rivals = [progress_curve(history([0.9], 5), ACCURACY)] * 3
    verdicts = [should_prune("halving", history([0.9], 5, loss=loss), ACCURACY, rivals) for loss in (0.5, 0.99, 2)]
    assert verdicts == [False, True, True]


@pytest.mark.parametrize("pruner", ["halving", "median"])
@pytest.mark.parametrize(("scores", "pruned"), [([0.2, 0.3, 0.5, 0.7], False), ([0.6, 0.68, 0.69, 0.7], True)])
def test_a_slow_starter_that_is_catching_up_goes_on(pruner, scores, pruned):
    rivals = [progress_curve(history([0.8] * 5 + [0.85] * 5, 10), ACCURACY)] * 3
    assert should_prune(pruner, history(scores, 10), ACCURACY, rivals) == pruned


@given(st.sampled_from(["halving", "median"]), st.integers(1, 60), st.integers(0, 30))
def test_a_worker_reports_every_evaluation_that_a_pruner_may_act_on(pruner, epochs, warm_epochs):
    histories = [history([0] * count, epochs, warm_epochs=warm_epochs) for count in range(1, epochs + 1)]
    assert all(may_be_judged(so_far) for so_far in histories if should_prune(pruner, so_far, ACCURACY, RIVALS))
    assert sum(map(may_be_judged, histories)) <= warm_epochs + 12
