"""What `search` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core.config.schema import RunConfig
from tune.reporting.summary import summary
from tune.reporting.tables import csv_table
from tune.reporting.verdict import verdict
from tune.study.record import Study
from tune.study.runs import Conclusion, Run
from tune.study.weights import Weights

if TYPE_CHECKING:
    import pandas as pd

_LEADERBOARD_ROWS = 20


@dataclass(frozen=True)
class SearchResult:
    """A finished study."""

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
    summary: str = field(repr=False)
    _table: tuple[list[str], list[dict[str, Any]]] = field(repr=False)

    @classmethod
    def of(cls, study: Study, conclusion: Conclusion, model_uri: str | None) -> SearchResult:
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
            summary(study, _LEADERBOARD_ROWS),
            csv_table(study),
        )

    def frame(self) -> pd.DataFrame:
        """One row for each trial, as `tune.results --csv` writes them."""
        import pandas as pd

        columns, rows = self._table
        return pd.DataFrame(rows, columns=columns)
