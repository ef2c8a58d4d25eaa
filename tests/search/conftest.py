import json
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from tune import pipeline as driver
from tune.execution.coordinator import Coordinator
from tune.execution.worker import Worker
from tune.planning.resources import Node, Placement
from tune.reporting import report
from tune.tracking import session as study_tracking

SPACE = {"train.lr": {"low": 1e-4, "high": 3e-2, "log": True}, "model.pooling": ["mean", "cls", "max"]}


@pytest.fixture(scope="session")
def write_space(text_run):
    def write(space=SPACE, base=(), folder=".", **search):
        content = {"base": {**text_run, **dict(base)}, "space": space, "search": {"confirm": False, **search}}
        (path := Path(folder, "space.yaml")).write_text(json.dumps(content))
        return path

    return write


@pytest.fixture
def without_ray(monkeypatch):
    """Runs a study's jobs here, two at a time in turns, and skips MLflow and the report.

    `started` lists the jobs handed out. `before_step` may raise, or return a cause of death for the worker.
    """
    hooks = SimpleNamespace(started=[], before_step=lambda run: None)

    def run_trials(plan, agenda, tracked, _address):
        coordinator = Coordinator(plan, agenda, Placement(1, 0, None), [Node("here", 2, 0)], [])
        tickets, workers = map(str, count()), {}
        while True:
            while job := coordinator.next_job(ticket := next(tickets)):
                workers[ticket] = Worker(job, plan.datasets, lambda config: config)
                hooks.started.append(coordinator.running[ticket].run.name)
            if not coordinator.running:
                return
            for ticket, attempt in list(coordinator.running.items()):
                if cause := hooks.before_step(attempt.run):
                    coordinator.on_death(ticket, cause, "memory" in cause)
                else:
                    coordinator.on_report(ticket, workers[ticket].advance())

    monkeypatch.setattr(driver, "_run_trials", run_trials)
    monkeypatch.setattr(study_tracking.StudyTracking, "end", lambda *_: None)
    monkeypatch.setattr(report, "render_report", lambda *_: "")
    return hooks
