"""The interval, the contest and the advice, on simulated predictions."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import norm

from benchmarks.verdicts import accuracy, coverage, false_gain_rate, simulated_run
from cls_core.config.schema import TextConfig
from cls_core.scoring.problem import ScoredRows
from cls_core.scoring.single_label import SingleLabel
from cls_core.scoring.uncertainty import Difference, Gain, metric_scorer
from cls_core.training.record import Evaluation
from tune.reporting.advice import advise, importances
from tune.reporting.verdict import verdict_word
from tune.stages.contest import Contest
from tune.study.runs import Choice, Conclusion, Outcome, Run, State
from tune.study.space import Dimension, Space

BASE = TextConfig().replace({"train.metric": "accuracy"})


def test_the_interval_covers_the_true_gain():
    assert 0.9 <= coverage(rows=150, seed_spread=0.1, studies=150) < 1


@pytest.mark.parametrize("evidence", ["test", "folds", "seeds"])
def test_a_gain_where_there_is_none_is_rare_and_a_real_one_is_found(evidence):
    assert false_gain_rate(evidence, studies=30) <= 0.1
    assert false_gain_rate(evidence, studies=5, advantage=1.0) == 1


def test_a_gain_that_rests_on_one_row_is_not_robust():
    # The winner gets a few more rows of the large classes right, and the one row of the small class.
    targets = np.array([0] * 150 + [1] * 150 + [2])
    ours, theirs = targets.copy(), targets.copy()
    ours[:6], theirs[2:14], theirs[-1] = 1, 1, 0
    sides = [[ScoredRows(side, np.zeros(301), np.zeros(301))] for side in (ours, theirs)]
    difference = Difference(*sides, targets, metric_scorer(SingleLabel(list("abc")), "macro_f1"))
    rest = difference.without_best_row
    assert difference.value > 0.3 and rest.value < 0.03 and 2 not in rest.targets
    gain = difference.judged()
    assert rest.interval()[0] <= 0 and (gain.interval[0] <= 0 or not gain.is_robust)


def contest(skills, costs=None, needs_verdict=False, same_luck=False):
    random = np.random.default_rng(0)
    folds = random.normal(size=(5, 100))
    runs = {
        (name, index): simulated_run(np.random.default_rng([index, 0 if same_luck else place]), skill, difficulty)
        for place, (name, skill) in enumerate(skills.items())
        for index, difficulty in enumerate(folds)
    }
    done = {key for key in runs if key[1] == 0}

    def outcomes(name, index):
        return runs[name, index] if (name, index) in done else None

    costs = costs or dict.fromkeys(skills, 1)
    rules = Contest(costs, "base", True, outcomes, [np.ones(100)] * 5, True, accuracy, 3, needs_verdict)
    while (standing := rules.standing(lambda *key: key in done)).open:
        done.update((name, standing.rounds_done + 1) for name in standing.open)
    return standing.leader, {name: sum(key[0] == name for key in done) - 1 for name in skills}


def test_no_run_is_spent_on_a_finalist_that_is_clearly_behind():
    winner, runs = contest({"base": -0.5, "good": 1.0, "close": 1.01})
    assert winner != "base" and runs["base"] == 0 and runs["good"] > 0
    assert contest({"base": -0.5, "good": 1.0}) == ("good", {"base": 0, "good": 0})


def test_without_test_data_base_runs_until_the_verdict_is_known():
    assert contest({"base": -0.5, "good": 1.0}, needs_verdict=True) == ("good", {"base": 1, "good": 1})


def test_of_finalists_that_tie_the_cheaper_wins():
    skills = {"base": -1, "large": 1.0, "small": 1.0}
    assert contest(skills, {"base": 1, "large": 8, "small": 2}, same_luck=True)[0] == "small"


def trial(number, point, scores, state=State.COMPLETE):
    history = [Evaluation(1, 2, 1, 0, {"accuracy": score, "loss": 1}, False) for score in scores]
    return Run("trial", f"trial {number}", BASE, point, number=number, outcome=Outcome(state, history))


@pytest.mark.parametrize(
    ("number", "gain", "word"),
    [
        (3, Gain(0.03, (0.01, 0.05)), "gain"),
        (3, Gain(0.03, (0.01, 0.05), 0.001, is_robust=False), "tie"),
        (3, Gain(0.02, (-0.01, 0.05)), "tie"),
        (3, Gain(-0.03, (-0.05, -0.01)), "loss"),
        (3, Gain(0.02), "unconfirmed"),
        (0, None, "base"),
    ],
)
def test_the_verdict_follows_the_interval(number, gain, word):
    winner = trial(number, {}, [0.9])
    study = SimpleNamespace(runs={winner.name: winner})
    assert verdict_word(study, Conclusion(Choice("", winner.name), winner.name, winner.name, gain)) == word


def test_importance_weighs_a_log_range_on_its_log_scale():
    """The score depends on the rate only in the lower decades, which are a hundredth of the linear range."""
    dimensions = [Dimension("train.lr", None, 1e-6, 1e-2, True), Dimension("model.dropout", None, 0.0, 0.3)]
    draws = np.random.default_rng(0).random((60, 2))
    points = [{"train.lr": 10 ** (4 * a - 6), "model.dropout": 0.3 * b} for a, b in draws]
    scores = [norm.cdf(10 * a - 3) + 0.4 * b for a, b in draws]
    trials = [trial(n, point, [score]) for n, (point, score) in enumerate(zip(points, scores, strict=True))]
    study = SimpleNamespace(space=Space(BASE, dimensions), metric="accuracy", trials=trials)
    assert importances(study)["train.lr"] > 0.8


def advice(lr=1e-4, dropout=0.1, curve=(0.9, 0.8), importance=0.5, dev_error=0.001, others="complete", fgm="complete"):
    dimensions = [Dimension("train.lr", None, 1e-5, 1e-3, True), Dimension("model.dropout", None, 0.0, 0.3)]
    dimensions.append(Dimension("adversarial.method", ["none", "fgm"]))
    winner = trial(1, {"train.lr": lr, "model.dropout": dropout, "adversarial.method": "none"}, curve)
    attacked = trial(2, {**winner.point, "adversarial.method": "fgm"}, [0.85], State(fgm))
    trials = [winner, *[trial(3, winner.point, [0.85], State(others))] * 8, attacked, attacked]
    study = SimpleNamespace(
        space=Space(BASE, dimensions),
        settings=SimpleNamespace(start=[], pruner="halving"),
        metric="accuracy",
        trials=trials,
        finished=lambda: trials,
        ranked=lambda _kind: [run for run in trials if run.state is State.COMPLETE],
    )
    shares = {"model.dropout": importance, "adversarial.method": importance}
    return " ".join(advise(study, winner, shares, 100, dev_error))


def test_each_piece_of_advice_has_its_cause():
    assert advice() == advice(dropout=0.0) == ""
    assert "train.lr (0.00095) is at the high edge" in advice(lr=9.5e-4)
    assert "model.dropout, adversarial.method did not matter" in advice(importance=0.01)
    assert "10 trial(s) fell behind" in advice(others="pruned", fgm="pruned")
    assert "still improving" in advice(curve=(0.8, 0.9))
    assert "too small to rank" in advice(dev_error=0.1)


def test_pruned_trials_alone_do_not_show_that_a_key_is_idle():
    assert advice(importance=0.01, fgm="pruned").startswith("model.dropout did not matter")
    assert "did not matter" not in advice(importance=0.01, others="pruned", fgm="pruned")
