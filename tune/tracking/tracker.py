"""Writes MLflow from the driver, on a thread of its own, so that a slow or absent server holds nothing up."""

import json
import re
import threading
import time
from dataclasses import asdict
from itertools import chain, count
from typing import Any
from urllib.parse import unquote

from cls_core.runtime.errors import first_line
from cls_core.runtime.files import digest, write_file
from tune.tracking.local_store import local_folder, own_store, prepare_own_store, registry_uri, tracking_uri
from tune.tracking.tracked_runs import TrackedRun

_RETRY_SECONDS = 2
_MAX_VALUE_CHARACTERS = 5000
_KEY, STUDY_TAG, _REVISION = "clstune.key", "clstune.study_id", "clstune.revision"
_NAME = "mlflow.runName"
# Without this an experiment's page opens on traces, of which a search has none.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


def without_credentials(text: str, uri: str) -> str:
    """Error messages quote the URI, whole or in parts."""
    login = re.search(r"://(.*)@", uri)
    secrets = [login[1], login[1].partition(":")[2]] if login else []
    secrets += re.findall(r"(?i)[?&][^=&]*(?:password|pwd|token|key|secret|sig)[^=&]*=([^&]+)", uri)
    for secret in filter(None, secrets):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text


def _databricks_user(uri: str) -> str:
    """Databricks names an experiment by its path in the workspace, and a user's own folder is private."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    return http_request_safe(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET").json()["userName"]


def _as_input(entry: dict[str, Any]) -> Any:
    from mlflow.entities import Dataset, DatasetInput, InputTag

    source, profile = json.dumps({"uri": entry["name"]}), json.dumps({"num_rows": entry["rows"]})
    dataset = Dataset(entry["name"], entry["digest"], "local", source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", entry["split"])])


class Tracker:
    """Sends each run's newest state. Sending is repeatable, so what a server missed is simply sent again."""

    def __init__(self, study_id: str, experiment: str) -> None:
        self.study_id, self.experiment = study_id, experiment
        self.uri, self._own_store = tracking_uri(), own_store()
        self.last_error = ""
        self._pending: dict[str, TrackedRun] = {}
        self._changed = threading.Condition()
        self._failures, self._closed = 0, False
        self._sent_points: dict[str, set[tuple[Any, ...]]] = {}
        # By key: the run's id, its revision and the params that it has. None until the server has been asked.
        self._known: dict[str, tuple[str, str | None, set[str]]] | None = None
        threading.Thread(target=self._work, name="mlflow", daemon=True).start()

    def put(self, *runs: TrackedRun) -> None:
        with self._changed:
            self._pending.update({run.key: run for run in runs})
            self._changed.notify_all()

    def close(self, seconds: float) -> bool:
        """Whether everything arrived. A remote store gets `seconds`; a failing one, two more tries."""
        with self._changed:
            self._failures = 0
            self._changed.notify_all()
            limit = None if self.uri.startswith("sqlite:") else seconds
            self._changed.wait_for(lambda: not self._pending or self._failures >= 2, limit)
            self._closed = True
            self._changed.notify_all()
            return not self._pending

    def describe_error(self, error: BaseException) -> str:
        return first_line(Exception(without_credentials(str(error), self.uri)))[:300]

    def run_id(self, key: str) -> str:
        assert self._known is not None
        return self._known[key][0]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._closed)
                if self._closed:
                    return
                run = next(iter(self._pending.values()))
            try:
                self._send(run)
                failed = False
            except Exception as error:  # whatever the store raises, the search goes on
                # A request may have arrived although its answer did not, so ask again what is there.
                self._known, self.last_error, failed = None, self.describe_error(error), True
            with self._changed:
                self._failures = self._failures + 1 if failed else 0
                if self._pending[run.key] is run:
                    del self._pending[run.key]
                    if failed:
                        # To the back, so that one run which the store refuses cannot block the rest.
                        self._pending[run.key] = run
                self._changed.notify_all()
                if failed:
                    self._changed.wait(_RETRY_SECONDS)

    def _active_experiment(self) -> str:
        """A deleted experiment keeps its name. Restoring it would bring back every run in it, so take the next."""
        first = self.experiment
        if self.uri.startswith("databricks") and not first.startswith("/"):
            first = f"/Users/{_databricks_user(self.uri)}/{first}"
        names = chain([first], (f"{first}-{number}" for number in count(2)))
        while True:
            name = next(names)
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                return self.client.create_experiment(name, tags=_EXPERIMENT_TAGS)
            if experiment.lifecycle_stage == "active":
                return experiment.experiment_id

    def _connect(self) -> dict[str, tuple[str, str | None, set[str]]]:
        from mlflow import MlflowClient
        from mlflow.entities import ViewType

        if self._own_store:
            prepare_own_store(self._own_store)
        self.client = MlflowClient(self.uri, registry_uri())
        self.experiment_id = self._active_experiment()
        known, token = {}, None
        while True:
            query = f"tags.`{STUDY_TAG}` = '{self.study_id}'"
            page = self.client.search_runs([self.experiment_id], query, ViewType.ACTIVE_ONLY, page_token=token)
            for run in page:
                known[run.data.tags[_KEY]] = (run.info.run_id, run.data.tags.get(_REVISION), set(run.data.params))
            if not (token := page.token):
                return known

    def _send(self, run: TrackedRun) -> None:
        from mlflow.entities import Metric, Param, RunTag

        if self._known is None:
            self._known = self._connect()
        known, client = self._known, self.client
        if run.parent_key and run.parent_key not in known:
            self._send(self._pending[run.parent_key])
        if run.key not in known:
            tags = {_KEY: run.key, STUDY_TAG: self.study_id}
            if run.parent_key:
                tags["mlflow.parentRunId"] = known[run.parent_key][0]
            created = client.create_run(self.experiment_id, int(run.started * 1000), tags, run.name)
            known[run.key] = (created.info.run_id, None, set())
        run_id, sent_revision, logged = known[run.key]
        revision = digest(asdict(run))
        if revision == sent_revision:
            return
        # The same timestamp every time, so that a metric sent twice is stored once.
        ended = int((run.ended or run.started) * 1000)
        # The points of a curve arrive while a run trains, and are not sent again when it ends.
        sent = self._sent_points.setdefault(run_id, set())
        metrics = [(name, value, step) for name, value, step in run.metrics if (name, value, step) not in sent]
        client.log_batch(
            run_id,
            [Metric(name, value, ended, step) for name, value, step in metrics],
            [Param(key, value[:_MAX_VALUE_CHARACTERS]) for key, value in run.params.items() if key not in logged],
            [
                RunTag(key, value[:_MAX_VALUE_CHARACTERS])
                for key, value in {**run.tags, "state": run.state, _NAME: run.name}.items()
            ],
        )
        sent.update(metrics)
        if run.datasets and sent_revision is None:
            client.log_inputs(run_id, list(map(_as_input, run.datasets)))
        for name, text in run.artifacts.items():
            # MLflow's client remembers a run's folder by its id, which a copied working folder shares.
            if self._own_store and (folder := local_folder(client.get_run(run_id).info.artifact_uri)):
                write_file(folder / name, text.encode())
            else:
                client.log_text(run_id, text, name)
        if run.status == "RUNNING":
            client.update_run(run_id, "RUNNING")
        else:
            client.set_terminated(run_id, run.status, ended if run.ended else int(time.time() * 1000))
        client.set_tag(run_id, _REVISION, revision)
        known[run.key] = (run_id, revision, logged | run.params.keys())
