"""The model that MLflow gets, and the stores that it goes to."""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import mlflow
import pandas as pd
import psutil
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations

from tune.search import search
from tune.tracking.local_store import prepare_own_store
from tune.tracking.tracker import Tracker


@pytest.fixture
def logged(write_space, in_process, texts, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    search(write_space(), data=texts("pair"), trials=1)
    return str(next(Path("mlruns").rglob("MLmodel")).parent)


def test_a_bad_request_is_refused_with_its_reason(logged):
    model = mlflow.pyfunc.load_model(logged)

    def post(records, params="{}"):
        body = f'{{"dataframe_records": {records}, "params": {params}}}'
        return invocations(body, "application/json", model, model.metadata.get_input_schema()).response

    assert '"label"' in post('[{"text_a": "owl", "text_b": null}]')
    for request, reason in (
        (['[{"subject": "owl", "body": "crow"}]'], "lacks the column.*text_a"),
        (['[{"text_a": "owl"}]'], "lacks the column.*text_b"),
        (['[{"text_a": "owl", "text_b": "crow"}]', '{"min_precision": 0.999}'], "cannot support a precision"),
    ):
        with pytest.raises(MlflowException, match=reason) as refusal:
            post(*request)
        assert refusal.value.get_http_status_code() == 400


def test_a_model_loads_after_one_of_another_release(logged, monkeypatch):
    """That one has left its own `cls_core` in the process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "cls_core"]:
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert len(mlflow.pyfunc.load_model(logged).predict(pd.DataFrame({"text_a": ["owl"], "text_b": ["saw"]}))) == 1


def test_the_local_store_is_closed_before_it_is_renamed(monkeypatch):
    """Windows renames no open file."""
    rename = Path.replace

    def checked(path, target):
        assert str(path) not in [file.path for file in psutil.Process().open_files()]
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", checked)
    prepare_own_store(path := Path("mlflow.db").resolve())
    assert path.is_file()


def test_databricks_gets_a_path_for_the_experiment_and_unity_catalog_for_the_model(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks://work")
    monkeypatch.setattr("mlflow.MlflowClient", client := mock.Mock())
    monkeypatch.setattr("mlflow.utils.databricks_utils.get_databricks_host_creds", mock.Mock())
    answer = SimpleNamespace(json=lambda: {"userName": "me@example.com"})
    monkeypatch.setattr("mlflow.utils.rest_utils.http_request_safe", lambda *_: answer)
    client().get_experiment_by_name.return_value = None
    client().search_runs.return_value = mock.MagicMock(token=None)
    (tracker := Tracker("id", "space"))._connect()
    tracker.close(0)
    assert client.call_args.args == ("databricks://work", "databricks-uc://work")
    assert client().create_experiment.call_args.args == ("/Users/me@example.com/space",)
