"""The messages between the driver and a worker."""

from dataclasses import dataclass, field
from typing import Any

from cls_core.config.schema import RunConfig
from cls_core.scoring.metrics import Outcomes
from cls_core.training.record import Evaluation


@dataclass(frozen=True)
class Job:
    config: RunConfig
    data_key: str
    # A trial sends its model if it could be kept; a confirmation run sends its dev predictions.
    is_confirmation: bool
    merit_to_beat: tuple[float, float] | None
    deadline: float | None


@dataclass(frozen=True)
class Report:
    """One evaluation, or a failure."""

    evaluation: Evaluation | None
    done: bool
    # The fields of `Outcome` that the worker knows.
    facts: dict[str, Any]
    failure: str = ""
    # The failure lies in the values tried, and not in the machine or the code.
    values_at_fault: bool = False
    files: dict[str, bytes] = field(default_factory=dict)
    dev_outcomes: Outcomes | None = None


class Envelope:
    """Tune copies, keeps and pickles every result. Emptied on arrival, this leaves it no weights to hold."""

    def __init__(self, report: Report) -> None:
        self._reports = [report]

    def __deepcopy__(self, _memo: dict[int, Any]) -> "Envelope":
        return self

    def take(self) -> Report:
        return self._reports.pop()
