"""A study's results as tables and sentences, for the terminal, the CSV file, MLflow and the report."""

import shlex
import statistics
from collections.abc import Sequence
from typing import Any

from cls_core.runtime.terminal import format_metrics, format_table, show
from tune.study.record import STUDIES, Study
from tune.study.runs import Conclusion, Run

Grid = tuple[list[str], list[list[Any]]]


def score_text(score: float | None) -> str:
    return "" if score is None else f"{score:.4f}"


def column_titles(keys: Sequence[str]) -> list[str]:
    """Without the section, where that is unambiguous."""
    names = [key.rpartition(".")[2] for key in keys]
    return [name if names.count(name) == 1 else key for name, key in zip(names, keys, strict=True)]


def point_cells(run: Run, keys: Sequence[str]) -> list[str]:
    return [(show(run.point[key]) or "null") if key in run.point else "" for key in keys]


def by_rank(study: Study) -> list[Run]:
    order = ("complete", "pruned", "running", "failed")
    trials = sorted(study.trials.values(), key=lambda trial: trial.merit, reverse=True)
    return sorted(trials, key=lambda trial: order.index(trial.state))


def leaderboard(study: Study, most: int | None, conclusion: Conclusion | None) -> Grid:
    keys, trials = study.space.keys, by_rank(study)
    leader = study.trials[conclusion.winner] if conclusion else study.leader()
    trials = [t for rank, t in enumerate(trials) if most is None or rank < most or t.number == 0 or t is leader]
    timed = study.settings.latency is not None
    rows = []
    for trial in trials:
        notes = [
            ("winner" if conclusion else "best so far") if trial is leader else "",
            "base" if trial.number == 0 else "",
            "over the latency limit" if trial.state == "complete" and not study.may_win(trial) else "",
            trial.outcome.reason if trial.outcome else "",
        ]
        state = trial.state if trial.outcome else "unfinished"
        facts = [trial.number, state, score_text(trial.score), *[trial.latency_ms] * timed, f"{trial.seconds:.0f}"]
        rows.append([*facts, *point_cells(trial, keys), ", ".join(filter(None, notes))])
    return ["trial", "state", study.metric, *["latency_ms"] * timed, "seconds", *column_titles(keys), ""], rows


def latency_front(study: Study) -> list[Run]:
    """The complete trials that no other beats on both score and latency, fastest first."""
    front: list[Run] = []
    timed = [trial for trial in study.trials.values() if trial.state == "complete" and trial.latency_ms is not None]
    for trial in sorted(timed, key=lambda trial: (trial.latency_ms, -trial.merit[0])):
        if not front or trial.merit[0] > front[-1].merit[0]:
            front.append(trial)
    return front


def front_table(study: Study) -> Grid:
    keys = study.space.keys
    rows = [[t.number, t.latency_ms, score_text(t.score), *point_cells(t, keys)] for t in latency_front(study)]
    return ["trial", "latency_ms", study.metric, *column_titles(keys)], rows


def confirmation_table(conclusion: Conclusion) -> Grid:
    rows = []
    for entry in conclusion.confirmed:
        scores = entry["scores"]
        spread = (
            ["", ""] if None in scores else [score_text(statistics.fmean(scores)), score_text(statistics.stdev(scores))]
        )
        each = " ".join(score_text(score) or "failed" for score in scores)
        rows.append([f"{entry['trial']}" + " (base)" * (entry["trial"] == 0), *spread, each])
    return ["trial", "mean", "sd", "each seed"], rows


def verdict_word(conclusion: Conclusion) -> str:
    if conclusion.winner == 0:
        return "base"
    if conclusion.interval is None:
        return "unconfirmed"
    low, high = conclusion.interval
    return "gain" if low > 0 else "loss" if high < 0 else "tie"


def verdict(study: Study, conclusion: Conclusion) -> str:
    winner, base, word = study.trials[conclusion.winner], study.trials[0], verdict_word(conclusion)
    scored = f"dev {study.metric} {score_text(winner.score)}"
    if word == "base":
        if len(study.trials) == 1:
            return f"Trial 0 (base) has {scored}."
        where = " on fresh seeds" if conclusion.confirmed else ""
        return f"Base (trial 0) wins with {scored}: no other trial did better{where}."
    if conclusion.gain is None:
        return f"Trial {winner.number} wins with {scored}. Base failed, so the gain is unknown."
    headline = f"Trial {winner.number} wins with {scored}, against {score_text(base.score)} for base (trial 0)."
    if conclusion.interval is None:
        return f"{headline} The gain of {conclusion.gain:+.4f} is unconfirmed, and partly luck."
    low, high = conclusion.interval
    meaning = {
        "gain": "a real gain",
        "tie": "a tie, since that is within noise",
        "loss": "a loss, the price of the latency limit",
    }[word]
    seeds = len(conclusion.confirmed[0]["seeds"])
    return (
        f"{headline} On {seeds} fresh seeds it gains {conclusion.gain:+.4f} "
        f"(95% interval {low:+.4f} to {high:+.4f}): {meaning}."
    )


def csv_table(study: Study) -> tuple[list[str], list[dict[str, Any]]]:
    rows = [
        {
            "trial": trial.number,
            "state": trial.state,
            "score": trial.score,
            **(trial.best.metrics if trial.best else {}),
            "latency_ms": trial.latency_ms,
            "seconds": round(trial.seconds, 2),
            **trial.point,
            "reason": trial.outcome.reason if trial.outcome else "",
        }
        for trial in study.trials.values()
    ]
    metrics = next((list(trial.best.metrics) for trial in study.trials.values() if trial.best), [])
    latency = ["latency_ms"] if study.settings.latency else []
    return ["trial", "state", "score", *metrics, *latency, "seconds", *study.space.keys, "reason"], rows


def summary(study: Study, most: int | None = None) -> str:
    folder, conclusion = STUDIES / study.name, study.conclusion()
    states = [trial.state for trial in study.finished()]
    counts = ", ".join(
        f"{states.count(state)} {state}" for state in ("complete", "pruned", "failed") if state in states
    )
    table = format_table(*leaderboard(study, most, conclusion))
    sections = [f"Study {study.name}: {counts or 'no trial has finished'}\n{table}"]
    if study.settings.latency:
        sections.append(f"Front of score against latency:\n{format_table(*front_table(study))}")
    if conclusion is None:
        offered = f" The best model so far is in {folder / 'model'}." if study.leader() else ""
        return "\n\n".join([*sections, f"The study is not finished; its search command continues it.{offered}"])
    if conclusion.confirmed:
        sections.append(
            f"Confirmation, dev {study.metric} on fresh seeds:\n{format_table(*confirmation_table(conclusion))}"
        )
    test = f"\nTest, scored once: {format_metrics(conclusion.test)}" if conclusion.test else ""
    sections.append(f"Verdict: {verdict(study, conclusion)}{test}")
    if conclusion.advice:
        sections.append("\n".join(["Advice:", *(f"  - {line}" for line in conclusion.advice)]))
    sections.append(
        f"Report: {folder / 'report.html'}\nNext:\n"
        f"  python -m cls_core.predict {shlex.quote(str(folder / 'model'))} FILE\n"
        f"  python -m tune.retrain {study.name}\n"
        "  mlflow ui"
    )
    return "\n\n".join(sections)
