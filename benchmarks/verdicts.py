"""Checks the verdict on simulated studies, with the product's own rules: `python -m benchmarks.verdicts`.

A run gets a row right if its skill beats the row's difficulty. Part of that difficulty is shared by all
configs, part is the config's own, and part is the run's; a seed also moves the run's skill as a whole.
"""

import argparse
from collections.abc import Iterator

import numpy as np
from scipy.stats import norm

from benchmarks.harness import Figure, report
from cls_core.scoring.problem import ScoredRows
from cls_core.scoring.uncertainty import Difference, Gain
from tune.stages.contest import Contest

_CONFIG_SPREAD, _RUN_SPREAD, _SEED_SPREAD = 0.4, 0.3, 0.03
_TRIALS, _FINALISTS, _DEV_ROWS, _TEST_ROWS = 12, 2, 100, 500


def accuracy(outcomes: ScoredRows, _targets: np.ndarray) -> float:
    return float(outcomes.predicted.mean())


def simulated_run(
    random: np.random.Generator, skill: float, difficulty: np.ndarray, seed_spread: float = 0
) -> ScoredRows:
    margin = skill + random.normal(0, seed_spread) - difficulty - random.normal(0, _RUN_SPREAD, len(difficulty))
    chance = norm.cdf(2 * margin)
    return ScoredRows(margin > 0, 1 - chance, 1 - (1 - chance) ** 2)


def coverage(rows: int, seed_spread: float, studies: int) -> float:
    """How often the interval between two fixed configs, on three seeds, holds their true difference."""
    random, skills, covered = np.random.default_rng(0), (1.1, 1.0), 0
    spread = np.sqrt(1 + _CONFIG_SPREAD**2 + _RUN_SPREAD**2 + seed_spread**2)
    truth = norm.cdf(skills[0] / spread) - norm.cdf(skills[1] / spread)
    for _ in range(studies):
        difficulties = random.normal(size=rows) + _CONFIG_SPREAD * random.normal(size=(2, rows))
        sides = [
            [simulated_run(random, skill, difficulty, seed_spread) for _ in range(3)]
            for skill, difficulty in zip(skills, difficulties, strict=True)
        ]
        low, high = Difference(*sides, np.ones(rows), accuracy).interval()
        covered += low <= truth <= high
    return covered / studies


def _study(random: np.random.Generator, evidence: str, advantage: float) -> Gain | None:
    """Dev picks the finalists out of the trials, and the contest picks the winner. Trial 0 is base."""
    skills = {str(number): 1.0 + advantage * (number > 0) for number in range(_TRIALS)}

    def fresh_rows(count: int) -> dict[str, np.ndarray]:
        shared = random.normal(size=count)
        return {name: shared + _CONFIG_SPREAD * random.normal(size=count) for name in skills}

    dev = fresh_rows(_DEV_ROWS)
    rounds = [dev] * 4 if evidence == "seeds" else [dev, *(fresh_rows(_DEV_ROWS) for _ in range(4))]
    runs = {
        (name, index): simulated_run(random, skill, rows[name], _SEED_SPREAD)
        for name, skill in skills.items()
        for index, rows in enumerate(rounds)
    }
    best = sorted(list(skills)[1:], key=lambda name: -runs[name, 0].brier_scores.mean())[:_FINALISTS]
    done = {(name, 0) for name in skills}
    contest = Contest(
        costs=dict.fromkeys(["0", *best], 1.0),
        base="0",
        base_may_win=True,
        outcomes=lambda name, index: runs[name, index] if (name, index) in done else None,
        targets=[np.ones(_DEV_ROWS)] * len(rounds),
        has_folds=evidence != "seeds",
        scorer=accuracy,
        contenders=_TRIALS - 1,
        needs_verdict=evidence != "test",
    )
    while (standing := contest.standing(lambda *key: key in done)).open:
        done.update((name, standing.rounds_done + 1) for name in standing.open)
    if evidence != "test" or standing.leader == "0":
        return contest.gain(standing.leader, standing.rounds_done)
    test = fresh_rows(_TEST_ROWS)
    sides = [[simulated_run(random, skills[name], test[name], _SEED_SPREAD)] for name in (standing.leader, "0")]
    return Difference(*sides, np.ones(_TEST_ROWS), accuracy).judged()


def false_gain_rate(evidence: str, studies: int, advantage: float = 0.0) -> float:
    """The share of studies that end in `gain`. Without an `advantage` over base, each of those is false."""
    random = np.random.default_rng(0)
    gains = [_study(random, evidence, advantage) for _ in range(studies)]
    return sum(bool(gain and gain.verdict == "gain") for gain in gains) / studies


def figures(studies: int) -> Iterator[Figure]:
    for evidence in ("test", "folds", "seeds"):
        found = f"found in {false_gain_rate(evidence, studies // 4, advantage=0.3):.0%} where the gain is 6 points"
        yield Figure(
            f"Percent of false gains, by {evidence}", 100 * false_gain_rate(evidence, studies), found, at_most=5
        )
    for rows, seed_spread in ((150, 0.0), (150, 0.1), (1500, 0.1)):
        name = f"Percent covered: {rows} rows, seed spread {seed_spread}"
        yield Figure(name, 100 * coverage(rows, seed_spread, studies), at_least=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("--studies", type=int, default=400)
    report(figures(parser.parse_args().studies))
