"""The link that opens a study's trials in MLflow's pages as a table, best first."""

import json
from urllib.parse import urlsplit

from cls_core.scoring.metrics import direction
from tune.reporting.tables import varied_keys
from tune.study.record import Study
from tune.tracking.tracked_runs import PARENT
from tune.tracking.tracker import Tracker

# Where a bare `mlflow ui` listens.
_LOCAL_PAGES = "http://127.0.0.1:5000"


def _pages(tracking_uri: str) -> str | None:
    """Without the login and the query, which may hold secrets."""
    store = urlsplit(tracking_uri)
    if store.scheme in ("http", "https"):
        return f"{store.scheme}://{store.netloc.rpartition('@')[2]}{store.path.rstrip('/')}"
    return _LOCAL_PAGES if store.scheme == "sqlite" else None


def share_table(study: Study, tracker: Tracker) -> str | None:
    """Saves the view as MLflow's own Share button does, since an address cannot choose columns.

    None for a service whose pages are not at a known address.
    """
    if (pages := _pages(tracker.uri)) is None:
        return None
    parent = tracker.run_id(PARENT)
    params = (f"params.`{'encoder' if key == 'model.name' else key}`" for key in varied_keys(study))
    view = {
        "searchFilter": f"tags.mlflow.parentRunId = '{parent}' AND tags.kind != 'screen'",
        "orderByKey": "metrics.`score`",
        "orderByAsc": direction(study.metric) < 0,
        "selectedColumns": ["metrics.`score`", "tags.`state`", "tags.`winner`", *params],
    }
    tracker.client.set_experiment_tag(tracker.experiment_id, f"mlflow.sharedViewState.{parent}", json.dumps(view))
    return (
        f"{pages}/#/experiments/{tracker.experiment_id}/runs?viewStateShareKey={parent}&workflowType=machine_learning"
    )
