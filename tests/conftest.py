import os
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.generated_graph import write_graph
from tests.tiny import write_encoder, write_texts

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(name, None)
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cls_core.runtime.outputs.user_cache_path", lambda _: tmp_path_factory.getbasetemp() / "cache")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return cache(lambda family="bert", depth=2: str(write_encoder(tmp_path_factory.mktemp(family), family, depth)))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    return cache(lambda kind="single_label": write_texts(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def text_run(encoder, texts):
    """Settings for a training that takes a fraction of a second."""
    train = {"epochs": 2, "batch_size": 16, "lr": 3e-3, "precision": "fp32", "device": "cpu"}
    return {"data.path": str(texts()), "model.name": encoder(), **{f"train.{k}": v for k, v in train.items()}}


@pytest.fixture(scope="session")
def graph_run(tmp_path_factory):
    write_graph(folder := tmp_path_factory.mktemp("graph"), 200)
    return {"task": "graph", "data.path": str(folder), "train.epochs": 4, "train.device": "cpu"}
