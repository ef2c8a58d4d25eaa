"""What `search` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cls_core.config.schema import RunConfig
from cls_core.runtime.display import Tabular
from tune.reporting.summary import summary
from tune.reporting.tables import csv_table
from tune.reporting.verdict import verdict
from tune.study.files import Weights
from tune.study.record import Study
from tune.study.runs import Conclusion, Run

_LEADERBOARD_ROWS = 20


@dataclass(frozen=True)
class SearchResult(Tabular):
    """A finished study. Its frame has a row for each trial, as `tune.results --csv` writes them."""

    name: str
    trials: list[Run] = field(repr=False)
    # A trial, or the frozen model.
    winner: Run = field(repr=False)
    verdict: str
    # The test metrics of the delivered model and of base, if there is labelled test data.
    test: dict[str, float] | None
    base_test: dict[str, float] | None
    model_dir: Path
    # What trains the delivered model again.
    best_config: RunConfig = field(repr=False)
    # The winner as an MLflow model, if it could be logged.
    model_uri: str | None
    # Opens the trials in MLflow's pages, best first.
    table_url: str | None = field(repr=False)
    summary: str = field(repr=False)
    _rows: tuple[list[str], list[dict[str, Any]]] = field(repr=False)

    @classmethod
    def of(cls, study: Study, conclusion: Conclusion, model_uri: str | None, table_url: str | None) -> SearchResult:
        return cls(
            study.name,
            study.trials,
            study.runs[conclusion.choice.winner],
            verdict(study, conclusion),
            conclusion.test,
            conclusion.base_test,
            Weights(study).offered,
            study.runs[conclusion.delivered].config,
            model_uri,
            table_url,
            summary(study, _LEADERBOARD_ROWS),
            csv_table(study),
        )

    def _table(self) -> dict[str, Any]:
        return {"columns": self._rows[0], "data": self._rows[1]}

    def _caption(self) -> str:
        return f"{self.verdict} The model is in {self.model_dir}."
