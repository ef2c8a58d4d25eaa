"""A Ray cluster of several nodes on loopback, joined with --address."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import cls_core
from cls_core.config.files import parse_config
from cls_core.encoders.hub import model_files_in
from cls_core.runtime.files import read_folder
from cls_core.tasks.text.backbone import load_backbone
from tests.search.processes import PATIENCE, free_port, started, tracked_runs, wait_until
from tests.tiny import command, pretend_gpus
from tune import delivery
from tune.execution.cluster import hub_variables, offline_ray, ray_session
from tune.execution.trainable import TrainingTrial
from tune.planning.resources import this_machine
from tune.study.record import Study


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    """Its head runs no trials."""
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    # A short path, since Ray's sockets live under it.
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, RAY_TMPDIR=scratch), offline_ray(True):
        from ray.cluster_utils import Cluster

        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        try:
            yield nodes
        finally:
            nodes.shutdown()


# One machine has one file system, so the nodes' Python is made to refuse the driver's folder.
BLINDFOLD = """
import sys

def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.chdir") and str(arguments[0]).startswith({folder!r}):
        raise PermissionError("the driver's folder is not on this node")

sys.addaudithook(refuse)
"""

# Only the driver can import it. Once the mark's folder exists, it fails for good in the next worker to call it, as a
# broken CUDA context does. The next two wait for each other, so that the trials are not over before both are up.
OWN_METRIC = """
import os
import time
from pathlib import Path

DRIVER = os.getpid()

def hits(true, predicted):
    mark = Path({mark!r})
    if os.getpid() != DRIVER and mark.parent.exists() and not mark.exists():
        mark.write_text(str(os.getpid()))
    if mark.exists() and mark.read_text() == str(os.getpid()):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if os.getpid() != DRIVER and mark.exists() and not (own := mark.with_name(str(os.getpid()))).exists():
        own.touch()
        while len(list(mark.parent.iterdir())) < 3 and time.time() < own.stat().st_mtime + 60:
            time.sleep(0.1)
    return sum(map(str.__eq__, true, predicted))
"""


def test_workers_need_no_files_and_a_lost_node_costs_no_trial(
    cluster, write_space, text_run, tmp_path, tmp_path_factory, monkeypatch
):
    Path("sitecustomize.py").write_text(BLINDFOLD.format(folder=str(tmp_path)))
    copies = {key: str(shutil.copytree(text_run[key], tmp_path / key)) for key in ("data.path", "model.name")}
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path.cwd())):
        peek = subprocess.run(
            [sys.executable, "-c", f"open('{copies['model.name']}/config.json')"], capture_output=True
        )
        assert b"not on this node" in peek.stderr
        nodes = [cluster.add_node(num_cpus=cpus, num_gpus=1) for cpus in (1, 4)]
    monkeypatch.chdir(tmp_path)
    base = {**copies, "train.epochs": 30, "train.patience": None, "train.device": "auto", "train.metric": "own:hits"}
    mark = tmp_path_factory.mktemp("marks") / "armed/broke"
    Path("own.py").write_text(OWN_METRIC.format(mark=str(mark)))
    write_space(base=base, trials=10, pruner="none", resources={"cpu": 1, "gpu": 0.5})

    arguments = ("-m", "tune.search", "--space", "space.yaml", "--address", cluster.address)
    # As under `ray job submit`, with a key that the driver sets too.
    job = json.dumps({"runtime_env": {"env_vars": {"HF_HUB_ETAG_TIMEOUT": "77"}}})
    variables = {"HF_TOKEN": "hf_secret", "HF_HUB_ETAG_TIMEOUT": "77", "RAY_JOB_CONFIG_JSON_ENV_VAR": job}
    with started(".", *arguments, **variables) as driver:
        wait_until(lambda: ": complete" in driver.output(), driver)
        cluster.remove_node(nodes[0], allow_graceful=False)
        removed = time.time()
        wait_until(lambda: "will run again" in driver.output(), driver)
        mark.parent.mkdir()
        assert driver.wait(PATIENCE) == 0, driver.output()

    # The jobs table is what Ray's dashboard and state API show.
    jobs = repr(cluster.global_state._connect_and_get_accessor().get_job_table())
    assert "HF_HUB_ETAG_TIMEOUT" in jobs and "hf_secret" not in jobs
    assert "3 trial(s) at once, each with 1 CPU and 0.5 GPU" in driver.output()
    deaths = [line for line in driver.output().splitlines() if "will run again" in line]
    assert len(deaths) > 1 and sum("CUDA error" in line for line in deaths) == 1
    assert driver.output().count("was given a GPU but trained on its CPU") == 1
    study = Study("space")
    assert [trial.state for trial in study.finished()] == ["complete"] * 10 and len(tracked_runs(".")[1]) == 10
    assert cls_core.load("mlruns/studies/space/model").config == delivery.winner(study).config

    # The remaining node's CPUs would hold four trials; its one card holds two.
    spans = [t.outcome for t in study.finished() if t.outcome.began > removed]
    assert max(sum(other.began <= span.began < other.ended for other in spans) for span in spans) == 2


def test_an_address_without_a_cluster_exits_2(write_space, capsys):
    assert command("tune.search", "--space", write_space(), "--address", f"127.0.0.1:{free_port()}", "--dry-run") == 2
    assert "No Ray cluster answers" in capsys.readouterr().err and not Path("mlruns").exists()


@pytest.mark.parametrize(
    ("cards", "has_driver", "expected"),
    [
        ([], False, (0, None)),
        ([(9, 0)], False, (0, None)),
        ([(7, 0)], True, (0, None)),
        ([(7, 0), (9, 0)], True, (1, "1")),
    ],
)
def test_our_ray_has_only_the_gpus_that_torch_can_use(monkeypatch, cards, has_driver, expected):
    """Left to count for itself, Ray also takes Apple Silicon for a GPU."""
    pretend_gpus(monkeypatch, cards, has_driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    given = []
    monkeypatch.setattr(
        "ray.init", lambda *_, num_gpus, **__: given.append((num_gpus, os.getenv("CUDA_VISIBLE_DEVICES")))
    )
    with ray_session(None):
        assert given == [expected] and this_machine()[0].gpus == expected[0]


def test_the_token_of_a_login_reaches_workers_as_a_secret(monkeypatch):
    Path("token").write_text("hf_secret")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", "token")
    assert hub_variables(secret=True)["HF_TOKEN"] == "hf_secret" and "HF_TOKEN" not in hub_variables(secret=False)


def test_a_workers_copy_of_an_encoder_has_its_name_and_its_modules(text_run):
    folder = shutil.copytree(text_run["model.name"], Path("e5-small-v2").resolve())
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    files = {name: path.read_bytes() for name, path in model_files_in(folder).items()}
    worker = SimpleNamespace(folders={str(folder): files}, copies=SimpleNamespace(name="copies"))
    with mock.patch("ray.get", lambda files: files):
        config = TrainingTrial._with_local_copies(worker, parse_config({"model.name": str(folder)}))
    assert load_backbone(config.model).prefix(config.model) == "query: "
    assert read_folder(Path(config.model.name)) == read_folder(folder) and config.model.name != str(folder)
