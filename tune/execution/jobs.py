"""The messages between the driver and a worker."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cls_core.config.schema import RunConfig
from cls_core.data.splitting import Partition
from cls_core.scoring.problem import ScoredRows
from cls_core.training.record import Merit
from tune.study.runs import Outcome, Run


@dataclass(frozen=True)
class Job:
    """All that a worker needs for one run, beside the data."""

    run: Run
    # The run's own, with the device and the threads of its slots.
    config: RunConfig
    rows: Partition
    # The model is sent back only if it scores at least this.
    merit_to_beat: Merit
    # Counted from its start on the worker, since the machines' clocks may differ.
    seconds: float = math.inf
    # Out of time, a run is dropped at once. But while the study has no model, it ends with what it has.
    must_give_a_model: bool = False
    # The settings that a screen must not vary.
    pinned: dict[str, Any] = field(default_factory=dict)
    # The state to go on from.
    state: np.ndarray | None = None


@dataclass(frozen=True)
class Report:
    """How a run stands at its start, after an evaluation, or at its end."""

    outcome: Outcome
    # The model folder. Ray passes arrays on without copying them, which it does not do for bytes.
    files: dict[str, np.ndarray] = field(default_factory=dict)
    # On the rows that the run was scored on.
    predictions: ScoredRows | None = None
    traceback: str = ""
    state: np.ndarray | None = None


class Envelope:
    """Tune copies, keeps and pickles every result. Emptied on arrival, this leaves it no weights to hold."""

    def __init__(self, report: Report) -> None:
        self._reports = [report]

    def __deepcopy__(self, _memo: dict[int, Any]) -> "Envelope":
        return self

    def take(self) -> Report:
        return self._reports.pop()
