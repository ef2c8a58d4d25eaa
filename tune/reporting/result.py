"""What `search` returns."""

from typing import Any

from cls_core.runtime.display import Tabular
from tune.reporting.summary import summary
from tune.reporting.tables import csv_table
from tune.reporting.verdict import verdict
from tune.study.record import Study
from tune.study.runs import Conclusion

_LEADERBOARD_ROWS = 20


class SearchResult(Tabular):
    """A finished study. Its frame has a row for each trial, as `tune.results --csv` writes them."""

    def __init__(self, study: Study, conclusion: Conclusion, model_uri: str | None, table_url: str | None) -> None:
        self.name, self.trials, self.winner = study.name, study.trials, study.runs[conclusion.winner]
        self.verdict, self.summary = verdict(study, conclusion), summary(study, _LEADERBOARD_ROWS)
        # The test metrics of the delivered model and of base, if there is labelled test data.
        self.test, self.base_test = conclusion.test, conclusion.base_test
        # The delivered model, and the config that trains it again.
        self.model_dir, self.best_config = study.folder / "model", study.runs[conclusion.delivered].config
        # The same model in MLflow, and the link that opens the trials there, where MLflow could be reached.
        self.model_uri, self.table_url = model_uri, table_url
        self._columns, self._rows = csv_table(study)

    def __repr__(self) -> str:
        return f"<SearchResult {self.name}: {self.winner.name} wins; the model is in {self.model_dir}>"

    def _table(self) -> dict[str, Any]:
        return {"columns": self._columns, "data": self._rows}

    def _caption(self) -> str:
        return f"{self.verdict} The model is in {self.model_dir}."
