"""The link that opens a study's trials in MLflow's pages as a table, the winner first."""

import json
import os
from urllib.parse import urlsplit

from tune.reporting.tables import varied_keys
from tune.study.record import Study
from tune.tracking.tracked_runs import PARENT, shown_name
from tune.tracking.tracker import Tracker


def _pages(tracking_uri: str) -> str | None:
    """Without the login and the query, which may hold secrets."""
    store = urlsplit(tracking_uri)
    if store.scheme in ("http", "https"):
        return f"{store.scheme}://{store.netloc.rpartition('@')[2]}{store.path.rstrip('/')}"
    # Where `mlflow ui` listens, which reads the same variable.
    return f"http://127.0.0.1:{os.environ.get('MLFLOW_PORT', 5000)}" if store.scheme == "sqlite" else None


def share_table(study: Study, tracker: Tracker) -> str | None:
    """Saves the view as MLflow's own Share button does, since an address cannot choose columns.

    None for a service whose pages are not at a known address.
    """
    if (pages := _pages(tracker.uri)) is None:
        return None
    parent = tracker.run_id(PARENT)
    params = (f"params.`{shown_name(study, key)}`" for key in varied_keys(study))
    view = {
        "searchFilter": f"tags.mlflow.parentRunId = '{parent}' AND tags.kind != 'screen'",
        "orderByKey": "metrics.`rank`",
        "orderByAsc": True,
        "selectedColumns": ["metrics.`rank`", "metrics.`score`", "tags.`state`", "tags.`winner`", *params],
    }
    tracker.client.set_experiment_tag(tracker.experiment_id, f"mlflow.sharedViewState.{parent}", json.dumps(view))
    return (
        f"{pages}/#/experiments/{tracker.experiment_id}/runs?viewStateShareKey={parent}&workflowType=machine_learning"
    )
