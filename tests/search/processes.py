"""Starts commands as a user would, each in a process group of its own, and reads what they leave."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow import MlflowClient

from tests.tiny import ROOT

PATIENCE = 240


@contextmanager
def started(folder, *arguments, **environment):
    """`python ARGUMENTS`, whose whole group is killed at the end, since Ray's agents outlive a killed driver."""
    log = Path(folder, f"log-{time.monotonic_ns()}.txt")
    paths = {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    variables = {name: value for name, value in {**os.environ, **paths, **environment}.items() if value is not None}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=variables,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    process.output = log.read_text
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition, process, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert (process.poll() is None or condition()) and time.monotonic() < deadline, process.output()
        time.sleep(pause)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch(url, body=None):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        return response.read()


def answers(url):
    try:
        return fetch(url) is not None
    except OSError:
        time.sleep(0.3)
        return False


def tracked_runs(folder, uri=None):
    """The study's run, its trials by number, and all runs."""
    client = MlflowClient(uri or f"sqlite:///{Path(folder).resolve() / 'mlflow.db'}")
    runs = client.search_runs([client.get_experiment_by_name("space").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    children = [run for run in children if run.data.tags["kind"] == "trial"]
    assert not [run for run in runs if run.info.status == "RUNNING"]
    return parent, sorted(children, key=lambda run: int(run.data.tags["trial"])), runs
