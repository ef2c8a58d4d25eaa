"""Logs a study's winner as an MLflow model, and registers it."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cls_core.exports.mlflow_export import WEIGHTS_PATH, write_mlflow_model
from cls_core.runtime.files import PARTIAL_SUFFIX, link_or_copy
from cls_core.tasks.saved_model import WEIGHTS
from tune import delivery
from tune.study.migrations import upgrade_model_tags
from tune.study.record import Study
from tune.tracking.local_store import local_folder, own_folder, registry_uri
from tune.tracking.tracked_runs import PARENT
from tune.tracking.tracker import Tracker


def _log(study: Study, tracker: Tracker, tags: dict[str, str]) -> Any:
    from mlflow.entities import LoggedModelOutput

    client, run_id, folder = tracker.client, tracker.run_id(PARENT), study.folder / "model"
    model = client.create_logged_model(tracker.experiment_id, "model", source_run_id=run_id, tags=tags)
    local = local_folder(model.artifact_location)
    with tempfile.TemporaryDirectory(dir=study.folder, prefix=".", suffix=PARTIAL_SUFFIX) as scratch:
        built = write_mlflow_model(folder, Path(scratch), run_id, model.model_id)
        if local is None:
            link_or_copy(folder / WEIGHTS, built / WEIGHTS_PATH)
        client.log_model_artifacts(model.model_id, str(built))
    if local is not None:
        link_or_copy(folder / WEIGHTS, local / WEIGHTS_PATH)
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=len(study.trials))])
    return client.finalize_logged_model(model.model_id, "READY")


def _registered(tracker: Tracker, model: Any, name: str) -> str:
    """The URI of the model's version under that name."""
    from mlflow.exceptions import MlflowException

    client = tracker.client
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if "ALREADY_EXISTS" not in error.error_code:
            raise
    found = next((v for v in client.search_model_versions(f"name = '{name}'") if model.model_id in str(v.source)), None)
    found = found or client.create_model_version(name, model.model_uri, tracker.run_id(PARENT), model_id=model.model_id)
    return f"models:/{name}/{found.version}"


def registered_models(client: Any, logged: Sequence[Any], run_id: str) -> list[Any]:
    """Unity Catalog lists versions by name only, so there any of these models of the run may be."""
    if not logged or registry_uri().startswith(("databricks-uc", "uc:")):
        return list(logged)
    pages = [client.search_model_versions()]
    while pages[-1].token:
        pages.append(client.search_model_versions(page_token=pages[-1].token))
    sources = [f"{version.source} {version.model_id}" for page in pages for version in page]
    return [model for model in logged if any(model.model_id in s or f"runs:/{run_id}" in s for s in sources)]


def log_winner(study: Study, tracker: Tracker) -> str | None:
    """The model's URI. Safe to repeat."""
    winner, delivered, client = delivery.winner(study), delivery.delivered(study), tracker.client
    if winner is None or delivered is None:
        return None
    run_id = tracker.run_id(PARENT)
    # A run that was cut and then trained to its end keeps its name, but not its time.
    tags = {
        "study": study.name,
        "trial": winner.label,
        "weights": str(delivered.outcome and delivered.outcome.recorded),
    }
    logged = client.search_logged_models([tracker.experiment_id], f"source_run_id = '{run_id}'")
    ready = (model for model in logged if str(model.status) == "READY")
    current = next((m for m in ready if upgrade_model_tags(m.tags, study.runs)["weights"] == tags["weights"]), None)
    current = current or _log(study, tracker, tags)

    name = study.settings.register_as
    superseded = [model for model in logged if model.model_id != current.model_id]
    # A registered model may be in use, so it stays.
    registered = registered_models(client, superseded, run_id)
    for model in superseded:
        if model not in registered:
            client.delete_logged_model(model.model_id)
            if local := own_folder(model.artifact_location):
                shutil.rmtree(local, ignore_errors=True)
    return _registered(tracker, current, name) if name else current.model_uri
