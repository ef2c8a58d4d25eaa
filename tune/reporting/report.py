"""Builds report.html: one file that needs no network."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from cls_core.data.dataset import Dataset, Split
from cls_core.runtime.files import megabytes
from cls_core.runtime.terminal import show, where_defined
from cls_core.scoring.problem import Problem, ScoredRows
from tune.delivery import scored_on_dev
from tune.reporting import plots, tables
from tune.reporting.advice import curve_and_score
from tune.reporting.verdict import verdict, why_it_won
from tune.study.files import RunFiles
from tune.study.record import Study
from tune.study.runs import Conclusion, short_name

_MISTAKES_SHOWN = 20
_TEXT_CHARACTERS = 400
_LEADERBOARD_ROWS = 100
# Of fewer, a plot shows nothing that the table does not.
_FEWEST_TRIALS_TO_PLOT = 8
Scored = tuple[Split, ScoredRows]


def _mistakes(rows: Split, outcomes: ScoredRows, problem: Problem) -> tables.Grid:
    """The wrong predictions with the largest losses: those that the model was surest of, or furthest off."""
    wrong = np.flatnonzero(problem.mistakes(outcomes.predicted, rows.targets))
    found = [
        [
            rows.inputs.describe(row)[:_TEXT_CHARACTERS],
            problem.spell(rows.targets[row]),
            problem.spell(outcomes.predicted[row]),
            f"{outcomes.losses[row]:.3f}",
            "" if rows.lines is None else int(rows.lines[row]) or "",
        ]
        for row in wrong[np.argsort(-outcomes.losses[wrong], kind="stable")][:_MISTAKES_SHOWN]
    ]
    return ["input", "label", "predicted", "loss", "line"], found


def _class_table(rows: Split, outcomes: ScoredRows, problem: Problem) -> tables.Grid | None:
    found = list(map(where_defined, problem.per_class(outcomes.predicted, rows.targets)))
    return (list(found[0]), [list(row.values()) for row in found]) if found else None


def _notes_first(grid: tables.Grid) -> tables.Grid:
    """The last column marks the winner, and would be out of sight."""
    titles, *rows = ([row[0], row[-1], *row[1:-1]] for row in (grid[0], *grid[1]))
    return titles, rows


def _embed(figure: go.Figure) -> str:
    figure.update_layout(template="plotly_white", title=None, height=figure.layout.height or 420, margin={"t": 30})
    return figure.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False, "responsive": True})


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return value if isinstance(value, str) else show(value)


def _model(study: Study, conclusion: Conclusion) -> str:
    """The delivered one, in words."""
    run = study.runs[conclusion.delivered]
    name = short_name(run.encoder) if run.encoder else f"A graph model ({run.config.flat()['model.encoder']})"
    how = "frozen" if not run.config.takes_steps else "fine-tuned" if run.encoder else "trained"
    pool = f" and {run.config.pool_rows:,} unlabelled ones" * bool(run.config.pool_rows)
    return f"{name}, {how}{', under a kernel head,' * run.config.has_kernel_head} on {run.rows:,} rows{pool}"


def _tiles(study: Study, conclusion: Conclusion, seconds_per_row: float) -> list[tuple[str, str]]:
    """The figures that the report opens with, each with its title."""
    metric, (ours, base), split = study.metric, scored_on_dev(study, conclusion), "test" if conclusion.test else "dev"
    own = conclusion.test[metric] if conclusion.test else ours.score
    of_base = (conclusion.base_test or {}).get(metric) if conclusion.test else base and base.score
    scores = {f"{metric} on {split}": own, "untuned base": of_base}
    scores["always the commonest answer"] = (conclusion.baseline or {}).get(metric)
    return [
        *((f"{score:.4f}", title) for title, score in scores.items() if score is not None),
        (f"{megabytes([RunFiles(study).folder(study.runs[conclusion.delivered])]):,.0f} MB", "on disk"),
        (f"{float(f'{1 / seconds_per_row:.2g}'):,g}", "rows a second on one worker, estimated"),
    ]


def render_reports(
    study: Study,
    conclusion: Conclusion,
    importance: dict[str, float],
    dataset: Dataset,
    shown: Mapping[str, Scored],
    seconds_per_row: float,
) -> tuple[str, str]:
    """The report, and the same without any text of the data.

    `shown` may hold the winner's `dev` rows from before any refit, the `test` rows, and the screen's as `left_out`.
    """
    winner, problem = study.runs[conclusion.winner], dataset.problem
    figures, has_many = {}, sum(trial.score is not None for trial in study.trials) >= _FEWEST_TRIALS_TO_PLOT
    if found := curve_and_score(study, conclusion):
        figures["Will more labels help?"] = [plots.score_by_rows(*found)]
    if study.settings.latency:
        figures["Score against latency"] = [plots.front_plot(study)]
    if has_many:
        figures["Best score over time"] = [plots.best_over_time(study)]
        figures.update({"Parameter importance": [plots.importance_bars(importance)]} if importance else {})
        figures.update(plots.parameter_plots(study))
    if any(trial.outcome and len(trial.outcome.history) > 1 for trial in study.trials):
        figures["Learning curves"] = [plots.learning_curves(study, winner)]
    name = "test" if "test" in shown else "dev"
    rows, outcomes = shown.get(name, (None, None))
    if rows and outcomes and outcomes.certainty is not None:
        is_right = ~problem.mistakes(outcomes.predicted, rows.targets)
        figures[f"Precision against coverage, on {name}"] = [plots.precision_curve(outcomes.certainty, is_right)]
        figures[f"Reliability, on {name}"] = [plots.reliability(outcomes.certainty, is_right)]
    confusion = plots.confusion_matrix(rows, outcomes, problem) if rows and outcomes else None

    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["cell"] = _cell
    render = partial(
        environment.get_template("report.html.jinja").render,
        name=study.name,
        data=dataset.summary(),
        verdict=verdict(study, conclusion),
        model=_model(study, conclusion),
        tiles=_tiles(study, conclusion, seconds_per_row),
        why=why_it_won(study, conclusion),
        split=name,
        on_test=tables.table_of_test_scores(conclusion),
        advice=conclusion.advice,
        encoders=tables.encoder_table(study),
        race=tables.race_table(study),
        rounds=tables.rounds_table(study, conclusion.choice),
        leaderboard=_notes_first(tables.leaderboard(study, _LEADERBOARD_ROWS, winner, is_final=True)),
        front=study.settings.latency and tables.front_table(study),
        figures={title: list(map(_embed, group)) for title, group in figures.items()},
        per_class={name: _class_table(*scored, problem) for name, scored in shown.items()},
        confusion=confusion and _embed(confusion),
        plotly=get_plotlyjs(),
    )
    return render(mistakes={name: _mistakes(*scored, problem) for name, scored in shown.items()}), render()
