"""Builds report.html: one file that needs no network."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import optuna
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from cls_core.data.dataset import Dataset
from cls_core.models.predictor import Scores
from cls_core.runtime.terminal import format_metrics, show
from cls_core.scoring.metrics import Outcomes
from tune.reporting import plots, summary
from tune.study.record import Study
from tune.study.runs import Conclusion

_MISTAKES_SHOWN = 20
_TEXT_CHARACTERS = 400
_LEADERBOARD_ROWS = 100


def _mistakes(dataset: Dataset, outcomes: Outcomes, confidence: np.ndarray | None) -> summary.Grid:
    """The wrong predictions that the model was surest of; for a regression, the largest errors."""
    dev, spell = dataset.dev, dataset.labels.spell
    wrong = np.flatnonzero((outcomes.predicted != dev.targets).reshape(len(dev), -1).any(axis=1))
    severity = outcomes.losses if confidence is None else confidence
    rows = [
        [
            dev.inputs.describe(row)[:_TEXT_CHARACTERS],
            spell(dev.targets[row]),
            spell(outcomes.predicted[row]),
            *([] if confidence is None else [f"{confidence[row]:.3f}"]),
        ]
        for row in wrong[np.argsort(-severity[wrong], kind="stable")][:_MISTAKES_SHOWN]
    ]
    return ["input", "true", "predicted", *([] if confidence is None else ["confidence"])], rows


def _embed(figure: go.Figure) -> str:
    figure.update_layout(template="plotly_white", title=None, height=figure.layout.height or 420, margin={"t": 30})
    return figure.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False, "responsive": True})


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return value if isinstance(value, str) else show(value)


def render_report(
    study: Study,
    conclusion: Conclusion,
    view: optuna.Study,
    importance: dict[str, float],
    dataset: Dataset,
    scores: Scores,
    outcomes: Outcomes,
    confidence: np.ndarray | None,
) -> str:
    figures = {"Best score over time": [plots.best_over_time(study)]}
    if study.settings.latency:
        figures["Score against latency"] = [plots.front_plot(study)]
    if importance:
        figures["Parameter importance"] = [plots.importance_bars(importance)]
    figures.update(plots.parameter_plots(study, view))
    figures["Learning curves"] = [plots.learning_curves(study, conclusion.winner)]

    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["cell"] = _cell
    return environment.get_template("report.html.jinja").render(
        name=study.name,
        metric=study.metric,
        data=dataset.summary(),
        verdict=summary.verdict(study, conclusion),
        test=conclusion.test and format_metrics(conclusion.test),
        advice=conclusion.advice,
        confirmation=conclusion.confirmed and summary.confirmation_table(conclusion),
        leaderboard=summary.leaderboard(study, _LEADERBOARD_ROWS, conclusion),
        front=study.settings.latency and summary.front_table(study),
        figures={title: list(map(_embed, group)) for title, group in figures.items()},
        per_class=scores.per_class and (list(scores.per_class[0]), [row.values() for row in scores.per_class]),
        confusion=scores.confusions and _embed(plots.confusion_matrix(scores.confusions, scores.per_class)),
        mistakes=_mistakes(dataset, outcomes, confidence),
        plotly=get_plotlyjs(),
    )
