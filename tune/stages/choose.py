"""Trains the best trials and base again on fresh seeds, and picks the winner by those runs."""

import io
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

from cls_core.data.dataset import Dataset
from cls_core.runtime.files import write_file
from cls_core.scoring.metrics import Outcomes, direction
from tune.stages.uncertainty import gain_interval
from tune.study.record import Study
from tune.study.runs import Conclusion, Run
from tune.study.weights import Weights

_FRESH_SEED_OFFSET = 1000


def fresh_seeds(study: Study) -> list[int]:
    count = study.settings.confirm.seeds if study.settings.confirm else 0
    return [(study.space.base.train.seed + _FRESH_SEED_OFFSET + index) % 2**32 for index in range(count)]


def candidates(study: Study, weights: Weights) -> list[Run]:
    """Base and the best other trials, or nothing if there is nothing to compare."""
    top = study.settings.confirm.top if study.settings.confirm else 0
    base = [trial for trial in study.trials.values() if trial.number == 0 and trial.state == "complete"]
    chosen = base + [trial for trial in study.ranked() if trial.number][:top]
    chosen = [trial for trial in chosen if trial.number == 0 or weights.has(trial)]
    return chosen if len(chosen) > 1 else []


def missing_runs(study: Study, weights: Weights) -> list[Run]:
    """Seed by seed, so that a time budget leaves whole rounds."""
    chosen = candidates(study, weights)
    return [
        replace(trial, seed=seed, outcome=None)
        for seed in fresh_seeds(study)
        for trial in chosen
        if (trial.number, seed) not in study.confirmations
    ]


def _outcomes_path(study: Study, run: Run) -> Path:
    return study.folder / "confirmations" / f"trial-{run.number}-seed-{run.seed}.npz"


def save_outcomes(study: Study, run: Run, outcomes: Outcomes) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, predicted=outcomes.predicted, losses=outcomes.losses)
    write_file(_outcomes_path(study, run), content.getvalue())


def _load_outcomes(study: Study, run: Run) -> Outcomes:
    with np.load(_outcomes_path(study, run)) as stored:
        return Outcomes(stored["predicted"], stored["losses"])


def choose_winner(study: Study, weights: Weights, dataset: Dataset) -> Conclusion:
    top, sign = study.ranked()[0], direction(study.metric)
    chosen = candidates(study, weights)
    seeds = [seed for seed in fresh_seeds(study) if all((t.number, seed) in study.confirmations for t in chosen)]
    runs = {trial.number: [study.confirmations[trial.number, seed] for seed in seeds] for trial in chosen}
    # A config that fails on another seed is not one to deliver.
    means = {
        number: statistics.fmean(run.score or 0 for run in ours)
        for number, ours in runs.items()
        if len(ours) >= 2 and all(run.score is not None for run in ours)
    }
    eligible = [number for number in means if study.may_win(study.trials[number])]
    if not eligible:
        base_score = study.trials[0].score
        gain = None if base_score is None or top.score is None else sign * (top.score - base_score)
        return Conclusion(study.basis(), top.number, top.number, [], gain, None)

    # Base comes first, so it wins an exact tie.
    winner = max(eligible, key=lambda number: round(sign * means[number], 12))
    confirmed = [{"trial": n, "seeds": seeds, "scores": [run.score for run in ours]} for n, ours in runs.items()]
    gain, interval = 0.0 if winner == 0 else None, None
    if winner and 0 in means:
        ours, base = ([_load_outcomes(study, run) for run in runs[number]] for number in (winner, 0))
        gain, *interval = gain_interval(ours, base, dataset.dev.targets, dataset.labels, study.metric)
    return Conclusion(study.basis(), winner, top.number, confirmed, gain, interval)
