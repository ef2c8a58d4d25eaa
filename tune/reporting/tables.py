"""A study's results as tables, for the terminal, the CSV file and the report."""

import statistics
from collections.abc import Sequence
from typing import Any

from cls_core.runtime.terminal import show
from tune.study.record import Study
from tune.study.runs import Choice, Conclusion, Run, State, short_name

Grid = tuple[list[str], list[list[Any]]]
_STATE_ORDER = (State.COMPLETE, State.PRUNED, State.CUT, State.RUNNING, State.FAILED)


def score_text(score: float | None) -> str:
    return "" if score is None else f"{score:.4f}"


def column_titles(keys: Sequence[str]) -> list[str]:
    """Without the section, where that is unambiguous."""
    names = [key.rpartition(".")[2] for key in keys]
    return [name if names.count(name) == 1 else key for name, key in zip(names, keys, strict=True)]


def value_text(key: str, value: Any) -> str:
    return show(short_name(value) if key == "model.name" else value) or "null"


def point_cells(run: Run, keys: Sequence[str]) -> list[str]:
    return [value_text(key, run.settings[key]) if key in run.settings else "" for key in keys]


def varied_keys(study: Study) -> list[str]:
    """The searched keys. Of many, those in which all trials but base agree are left out, except the encoder."""
    others, keys = [trial for trial in study.trials if not trial.is_base], study.space.keys
    if len(keys) < 8 or len(others) < 2:
        return list(keys)
    return [key for key in keys if key == "model.name" or len({str(t.point.get(key)) for t in others}) > 1]


def leaderboard(study: Study, most: int | None, winner: Run | None, is_final: bool) -> Grid:
    keys, runs = varied_keys(study), study.candidates
    runs = sorted(sorted(runs, key=lambda run: run.merit, reverse=True), key=lambda run: _STATE_ORDER.index(run.state))
    runs = [run for rank, run in enumerate(runs) if most is None or rank < most or run.is_base or run is winner]
    timed, smooth = study.settings.latency is not None, study.space.base.train.ranks_by_smooth
    rows = []
    for run in runs:
        notes = [
            ("winner" if is_final else "best so far") if run is winner else "",
            "base" if run.is_base else "",
            f"{run.name.removeprefix('pool ')} with {run.config.pool_rows:,} unlabelled rows" * (run.kind == "pool"),
            "over the latency limit" if run.state is State.COMPLETE and not study.is_eligible(run) else "",
            run.reason,
        ]
        scores = [score_text(run.score), *[score_text(run.smooth)] * smooth]
        facts: list[Any] = [run.kind if run.number is None else run.number, run.state if run.outcome else "unfinished"]
        facts += [*scores, *[run.latency_ms] * timed, f"{run.seconds:.0f}"]
        rows.append([*facts, *point_cells(run, keys), ", ".join(filter(None, notes))])
    titles = ["trial", "state", study.metric, *["smooth"] * smooth, *["latency_ms"] * timed, "seconds"]
    return [*titles, *column_titles(keys), ""], rows


def encoder_table(study: Study) -> Grid:
    """What each encoder gives, frozen and tuned, and what a text costs with it."""
    rows = []
    for screen in sorted(study.screens, key=lambda run: run.merit, reverse=True):
        name = screen.point["model.name"]
        tuned = next((trial for trial in study.ranked(study.trials) if trial.encoder == name), None)
        if screen.outcome and screen.outcome.variants:
            best = screen.outcome.variants[0]
            settings = " ".join(f"{key.rpartition('.')[2]}={show(value)}" for key, value in best.settings.items())
            figures = [score_text(screen.score), score_text(best.smooth), score_text(tuned.score if tuned else None)]
            rows.append([short_name(name), *figures, f"{1000 * best.seconds_per_text:.1f}", settings])
        else:
            rows.append([short_name(name), "", "", "", "", screen.outcome.reason if screen.outcome else "unfinished"])
    return ["encoder", f"frozen {study.metric}", "smooth", "tuned, on dev", "ms a text", "best frozen settings"], rows


def latency_front(study: Study) -> list[Run]:
    """The complete trials that no other beats on both score and latency, fastest first."""
    front: list[Run] = []
    timed = [trial for trial in study.trials if trial.state is State.COMPLETE and trial.latency_ms is not None]
    for trial in sorted(timed, key=lambda trial: (trial.latency_ms, -trial.merit[0])):
        if not front or trial.merit[0] > front[-1].merit[0]:
            front.append(trial)
    return front


def front_table(study: Study) -> Grid:
    keys = study.space.keys
    rows = [[t.number, t.latency_ms, score_text(t.score), *point_cells(t, keys)] for t in latency_front(study)]
    return ["trial", "latency_ms", study.metric, *column_titles(keys)], rows


def rounds_table(study: Study, choice: Choice) -> Grid:
    """Empty where no finalist was trained again."""
    rows = []
    for name, names in choice.rounds.items():
        runs = [study.runs[run_name] for run_name in names if run_name in study.runs]
        scored = [run for run in runs if run.best and run.score is not None]
        mean = statistics.fmean(run.score or 0 for run in scored) if scored else None
        smooths = [run.smooth for run in scored if run.smooth is not None]
        each = " ".join(score_text(run.score) or str(run.state) for run in runs) or "behind on dev already"
        title = name + " (base)" * study.runs[name].is_base
        rows.append([title, score_text(mean), score_text(statistics.fmean(smooths) if smooths else None), each])
    return ["finalist", f"mean {study.metric}", "smooth", "each round"], rows if any(choice.rounds.values()) else []


def race_table(study: Study) -> Grid:
    """The runs on all rows that followed trials on a sample. A lead is scored on fewer dev rows than a final run."""
    runs = [run for run in study.runs.values() if run.repeats and run.outcome and not run.config.data.sample_rows]
    rows = []
    for run in runs if study.space.base.data.sample_rows else []:
        epochs = f"{run.outcome.history[-1].epoch:.1f}" if run.outcome and run.best and run.config.takes_steps else ""
        scores = [score_text(run.score) or run.reason, score_text(run.smooth)]
        rows.append([run.name, short_name(run.encoder or ""), epochs, *scores, f"{run.seconds:.0f}"])
    return ["run", "encoder", "epochs", f"dev {study.metric}", "smooth", "seconds"], rows


def table_of_test_scores(conclusion: Conclusion) -> Grid:
    """Empty without test data."""
    models = {"delivered": conclusion.test, "base": conclusion.base_test, "the commonest answer": conclusion.baseline}
    metrics = list(conclusion.test or ())
    rows = [[name, *(score_text(found.get(metric)) for metric in metrics)] for name, found in models.items() if found]
    return ["", *metrics], rows if metrics else []


def csv_table(study: Study) -> tuple[list[str], list[dict[str, Any]]]:
    rows = [
        {
            "trial": trial.number,
            "state": str(trial.state),
            "score": trial.score,
            **(trial.best.metrics if trial.best else {}),
            "smooth": trial.smooth,
            "latency_ms": trial.latency_ms,
            "seconds": round(trial.seconds, 2),
            **trial.point,
            "reason": trial.reason,
        }
        for trial in study.trials
    ]
    metrics = next((list(trial.best.metrics) for trial in study.trials if trial.best), [])
    further = ["smooth"] * study.space.base.train.ranks_by_smooth + ["latency_ms"] * bool(study.settings.latency)
    return ["trial", "state", "score", *metrics, *further, "seconds", *study.space.keys, "reason"], rows
