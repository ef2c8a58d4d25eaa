"""The address that opens a study's trials in MLflow's pages as a table, best first."""

from urllib.parse import quote, urlencode, urlsplit

from cls_core.scoring.metrics import direction
from tune.reporting.tables import varied_keys
from tune.study.record import Study

# Where a bare `mlflow ui` listens.
_LOCAL_PAGES = "http://127.0.0.1:5000"


def table_url(study: Study, tracking_uri: str, experiment_id: str, parent_id: str) -> str | None:
    """None for a service whose pages are not at a known address."""
    store = urlsplit(tracking_uri)
    if store.scheme in ("http", "https"):
        # Without the login and the query, which may hold secrets.
        pages = f"{store.scheme}://{store.netloc.rpartition('@')[2]}{store.path.rstrip('/')}"
    elif store.scheme == "sqlite":
        pages = _LOCAL_PAGES
    else:
        return None
    keys = ("encoder" if key == "model.name" else key for key in varied_keys(study))
    view = {
        "searchFilter": f"tags.mlflow.parentRunId = '{parent_id}' AND tags.kind = 'trial'",
        "orderByKey": "metrics.`score`",
        "orderByAsc": str(direction(study.metric) < 0).lower(),
        "selectedColumns": ",".join(["metrics.`score`", "tags.`state`", *(f"params.`{key}`" for key in keys)]),
    }
    return f"{pages}/#/experiments/{experiment_id}/runs?{urlencode(view, safe=',', quote_via=quote)}"
