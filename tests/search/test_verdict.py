from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
from scipy.stats import norm

from cls_core.config.schema import TextConfig
from cls_core.scoring.metrics import Outcomes
from cls_core.scoring.problem import Labels
from cls_core.training.record import Evaluation
from tune.reporting.advice import advise, importances
from tune.reporting.summary import verdict_word
from tune.stages import uncertainty
from tune.study.runs import Conclusion, Outcome, Run
from tune.study.space import Dimension, Space


@pytest.mark.parametrize(("rows", "seed_spread"), [(150, 0.0), (150, 0.1), (1500, 0.1)])
def test_the_interval_covers_the_true_gain(rows, seed_spread, monkeypatch):
    """A run gets a row right if its skill beats the row's difficulty; seeds move the skill, and add noise."""
    monkeypatch.setattr(uncertainty, "_RESAMPLES", 40)
    monkeypatch.setattr(uncertainty, "score", lambda found, *_: {"accuracy": found.predicted.mean()})
    random, skills, trials = np.random.default_rng(0), (1.1, 1.0), 400
    spread = np.sqrt(1 + 0.4**2 + 0.3**2 + seed_spread**2)
    truth = norm.cdf(skills[0] / spread) - norm.cdf(skills[1] / spread)

    def runs(skill, shared):
        difficulty = shared + 0.4 * random.normal(size=rows)
        right = [skill + random.normal(0, seed_spread) > difficulty + random.normal(0, 0.3, rows) for _ in range(3)]
        return [Outcomes(row, row) for row in right]

    covered = 0
    for _ in range(trials):
        shared = random.normal(size=rows)
        sides = [runs(skill, shared) for skill in skills]
        _, low, high = uncertainty.gain_interval(*sides, np.ones(rows), Labels("single_label"), "accuracy")
        covered += low <= truth <= high
    print(f"coverage {covered / trials:.3f}")
    assert 0.925 <= covered / trials <= 0.995


@pytest.mark.parametrize(
    ("winner", "interval", "word"),
    [(3, [0.01, 0.05], "gain"), (3, [-0.01, 0.05], "tie"), (3, None, "unconfirmed"), (0, None, "base")],
)
def test_a_gain_within_noise_is_a_tie(winner, interval, word):
    assert verdict_word(Conclusion("", winner, 3, [], 0.02, interval)) == word


def test_importance_goes_to_the_key_that_moves_the_score():
    def objective(trial):
        return 0.01 * trial.suggest_float("idle", 0, 1) - (trial.suggest_categorical("kind", list("abc")) == "a")

    view = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    view.optimize(objective, n_trials=12)
    assert importances(view)["kind"] > 0.7


def advice(lr=1e-4, dropout=0.1, curve=(0.9, 0.8), importance=0.5, dev_error=0.001, others="complete", fgm="complete"):
    base = TextConfig().replace({"train.metric": "accuracy"})
    dimensions = [Dimension("train.lr", None, 1e-5, 1e-3, True), Dimension("model.dropout", None, 0.0, 0.3)]
    dimensions.append(Dimension("adversarial.method", ["none", "fgm"]))

    def outcome(scores, state="complete"):
        return Outcome(state, [Evaluation(1, 2, 1, 0, {"accuracy": s, "loss": 1}, False) for s in scores])

    winner = Run(1, base, {"train.lr": lr, "model.dropout": dropout, "adversarial.method": "none"}, outcome(curve))
    attacked = Run(2, base, {**winner.point, "adversarial.method": "fgm"}, outcome([0.85], fgm))
    trials = [winner, *[replace(winner, outcome=outcome([0.85], others))] * 8, attacked, attacked]
    ranked = [trial for trial in trials if trial.state == "complete"]
    study = SimpleNamespace(
        space=Space(base, dimensions), metric="accuracy", finished=lambda: trials, ranked=lambda: ranked
    )
    shares = {"model.dropout": importance, "adversarial.method": importance}
    return " ".join(advise(study, winner, shares, 100, dev_error))


def test_each_piece_of_advice_has_its_cause():
    assert advice() == advice(dropout=0.0) == ""
    assert "train.lr (0.00095) is at the high edge" in advice(lr=9.5e-4)
    assert "model.dropout, adversarial.method did not matter" in advice(importance=0.01)
    assert "10 fell behind early" in advice(others="pruned", fgm="pruned")
    assert "still improving" in advice(curve=(0.8, 0.9))
    assert "too small to rank" in advice(dev_error=0.1)


def test_pruned_trials_alone_do_not_show_that_a_key_is_idle():
    assert advice(importance=0.01, fgm="pruned").startswith("model.dropout did not matter")
    assert "did not matter" not in advice(importance=0.01, others="pruned", fgm="pruned")
