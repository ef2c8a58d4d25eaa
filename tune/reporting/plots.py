"""The report's plots. Plotly reads a subset of HTML in its texts, so users' words are escaped first."""

import html
import warnings
from typing import Any

import numpy as np
import plotly.graph_objects as go
from optuna.visualization import plot_parallel_coordinate, plot_slice

from cls_core.data.dataset import Split
from cls_core.runtime.terminal import show
from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import Problem, ScoredRows
from cls_core.training.record import LearningCurve
from tune.reporting.advice import scored_view
from tune.reporting.tables import latency_front
from tune.study.record import Study
from tune.study.runs import Run, State, short_name
from tune.study.space import Dimension

_MAX_CURVES = 100
_CURVE_POINTS, _RELIABILITY_BINS = 300, 10
_SLICES_IN_A_ROW = 4
_MAX_MATRIX_CLASSES = 120
_BLUE, _GREY, _RED = "#3b6fb6", "#9aa3ad", "#d1495b"
_COLOURS = {"complete": _BLUE, "pruned": _GREY, "cut": _GREY, "winner": _RED, "base": "#2a9d8f"}


def _plain(value: Any) -> str:
    return html.escape(show(value) or "null", quote=False)


def best_over_time(study: Study) -> go.Figure:
    figure = go.Figure(layout={"xaxis_title": "seconds", "yaxis_title": f"dev {study.metric}"})
    for state in ("pruned", "complete"):
        ended = [(t.outcome.study_seconds, t.score, t.name) for t in study.trials if t.outcome and t.state == state]
        x, y, names = ([trial[part] for trial in sorted(ended)] for part in range(3))
        figure.add_scatter(x=x, y=y, text=names, name=state, mode="markers", marker_color=_COLOURS[state])
    best = (np.maximum if direction(study.metric) > 0 else np.minimum).accumulate(np.array(y, float)).tolist()
    return figure.add_scatter(x=x, y=best, name="best so far", mode="lines", line_shape="hv", line_color=_RED)


def learning_curves(study: Study, winner: Run) -> go.Figure:
    figure = go.Figure(layout={"xaxis_title": "epoch", "yaxis_title": f"dev {study.metric}"})
    trials = sorted(study.finished(), key=lambda t: (t.is_base or t is winner, t.merit), reverse=True)[:_MAX_CURVES]
    for trial in reversed([trial for trial in trials if trial.score is not None]):
        assert trial.outcome is not None
        history, pruned = trial.outcome.history, trial.state is not State.COMPLETE
        kind = "winner" if trial is winner else "base" if trial.is_base else str(trial.state)
        figure.add_scatter(
            x=[evaluation.epoch for evaluation in history],
            y=[evaluation.metrics[study.metric] for evaluation in history],
            name=trial.name + f" ({kind})" * (kind != "complete"),
            mode="lines+markers",
            line={
                "color": None if kind == "complete" else _COLOURS[kind],
                "dash": "dot" if pruned else "solid",
                "width": 1.5 + (trial is winner),
            },
            marker={"symbol": "x" if pruned else "circle", "size": [0] * (len(history) - 1) + [8]},
        )
    # Without the colours of the winner and of base.
    return figure.update_layout(
        legend_traceorder="reversed", colorway=[_BLUE, "#e9a23b", "#8e6bbf", "#8c6d52", "#5bb4e5"]
    )


def score_by_rows(curve: LearningCurve, rows: int, score: float) -> go.Figure:
    (likely, low, high), ticks = curve.forecast(score), sorted({*curve.rows, rows, 2 * rows})
    axis = {"title": "labelled rows", "type": "log", "tickvals": ticks}
    figure = go.Figure(layout={"xaxis": axis, "yaxis_title": curve.metric})
    figure.add_scatter(x=curve.rows, y=curve.scores, name="frozen encoder, by leave-one-out", line_color=_BLUE)
    bars = {"array": [0, high - likely], "arrayminus": [0, likely - low]}
    line = {"color": _RED, "dash": "dot"}
    return figure.add_scatter(
        x=[rows, 2 * rows], y=[score, likely], error_y=bars, line=line, name="delivered model, and forecast"
    )


def importance_bars(importance: dict[str, float]) -> go.Figure:
    bars = go.Bar(x=list(importance.values())[::-1], y=list(importance)[::-1], orientation="h", marker_color=_BLUE)
    return go.Figure(bars, {"xaxis_title": "share of importance"})


def _escaped(dimension: Dimension, value: Any) -> tuple[Dimension, Any]:
    """Numbers stay numbers, which keeps their axes in order."""
    if all(type(choice) in (int, float) for choice in dimension.choices or []):
        return dimension, value
    choices = [*(dimension.choices or []), value]
    if dimension.key == "model.name" and len(set(map(short_name, choices))) == len(set(choices)):
        choices = list(map(short_name, choices))
    return Dimension(dimension.key, list(map(_plain, choices[:-1]))), _plain(choices[-1])


def parameter_plots(study: Study) -> dict[str, list[go.Figure]]:
    safe = scored_view(study, _escaped)
    scored = [row for row in safe.get_trials(deepcopy=False) if row.value is not None]
    keys = [key for key in study.space.keys if any(key in row.params for row in scored)]
    # A line needs a value on every axis, so keys that apply only sometimes stay out of the second plot.
    always = [key for key in keys if all(key in row.params for row in scored[1:] or scored)]
    plots = {}
    with warnings.catch_warnings(action="ignore"):
        if keys:
            rows = [keys[start : start + _SLICES_IN_A_ROW] for start in range(0, len(keys), _SLICES_IN_A_ROW)]
            slices = [plot_slice(safe, row, target_name=study.metric) for row in rows]
            # Each panel would scale its colours to its own trials, though a row has one colour bar.
            colours = {"cmin": 0, "cmax": len(study.trials) - 1}
            plots["Score by value"] = [
                figure.update_traces(marker=colours).update_layout(width=None, height=320) for figure in slices
            ]
        if always:
            plots["Parallel coordinates"] = [plot_parallel_coordinate(safe, always, target_name=study.metric)]
    return plots


def front_plot(study: Study) -> go.Figure:
    figure = go.Figure(layout={"xaxis_title": "latency (ms)", "yaxis_title": f"dev {study.metric}"})
    scored = [trial for trial in study.finished() if trial.score is not None]
    for name, trials, mode in (("trials", scored, "markers"), ("front", latency_front(study), "lines+markers")):
        x, y = [trial.latency_ms for trial in trials], [trial.score for trial in trials]
        figure.add_scatter(x=x, y=y, text=[trial.name for trial in trials], name=name, mode=mode, line_shape="hv")
    return figure


def precision_curve(certainty: np.ndarray, is_right: np.ndarray) -> go.Figure:
    """Accepting the surest rows first."""
    counts = np.arange(1, len(is_right) + 1)
    precision = is_right[np.argsort(-certainty, kind="stable")].cumsum() / counts
    step = -(-len(counts) // _CURVE_POINTS)
    line = go.Scatter(x=counts[::-step] / len(counts), y=precision[::-step], line_color=_BLUE)
    return go.Figure(line, {"xaxis_title": "share of the rows accepted", "yaxis_title": "precision"})


def reliability(certainty: np.ndarray, is_right: np.ndarray) -> go.Figure:
    """Bins of equally many rows. A calibrated model lies on the diagonal."""
    bins = np.array_split(np.argsort(certainty), min(_RELIABILITY_BINS, len(certainty)))
    figure = go.Figure(layout={"xaxis_title": "predicted chance of being right", "yaxis_title": "share right"})
    figure.add_scatter(x=[0, 1], y=[0, 1], mode="lines", name="calibrated", line={"dash": "dot", "color": _GREY})
    x, y = ([float(values[rows].mean()) for rows in bins] for values in (certainty, is_right))
    return figure.add_scatter(x=x, y=y, mode="lines+markers", name="model", line_color=_BLUE)


def confusion_matrix(rows: Split, outcomes: ScoredRows, problem: Problem) -> go.Figure | None:
    """With very many classes, those with the lowest F1. None where a row has no single class."""
    if not (cells := problem.confusions(outcomes.predicted, rows.targets)):
        return None
    per_class = problem.per_class(outcomes.predicted, rows.targets)
    worst = sorted(per_class, key=lambda row: (not row["support"], row["f1"]))[:_MAX_MATRIX_CLASSES]
    names = [row["label"] for row in per_class if row in worst]
    position = {name: index for index, name in enumerate(names)}
    counts = np.zeros((len(names), len(names)), dtype=int)
    for cell in cells:
        if cell["true"] in position and cell["predicted"] in position:
            counts[position[cell["true"]], position[cell["predicted"]]] = cell["count"]
    ticks, is_small = [_plain(name) for name in names], len(names) <= 20
    heatmap = go.Heatmap(
        z=counts,
        x=ticks,
        y=ticks,
        colorscale="Blues",
        texttemplate="%{z}" if is_small else None,
        hovertemplate="true %{y}<br>predicted %{x}<br>%{z} rows<extra></extra>",
    )
    axis = {"type": "category", "automargin": True, "dtick": 1, "tickfont_size": 12 if is_small else 8}
    layout = {"xaxis": {**axis, "title": "predicted"}, "yaxis": {**axis, "title": "true", "autorange": "reversed"}}
    return go.Figure(heatmap, {**layout, "height": max(460, 250 + 10 * len(names))})
