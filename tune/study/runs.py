"""What a study remembers of its runs, its choice and its end. Plain data, stored as JSON."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from cls_core.config.schema import Resolved, RunConfig
from cls_core.scoring.problem import Calibration
from cls_core.scoring.uncertainty import Difference
from cls_core.training.record import Evaluation, Goal, Merit, Variant
from tune.study.space import Point

BASE = "trial 0"
WORST: Merit = (float("-inf"), float("-inf"))


class Kind(StrEnum):
    """Why a run was made."""

    # One frozen encoder, scored in every variant by leave-one-out.
    SCREEN = "screen"
    # The screen's best, trained and scored as a trial is.
    FROZEN = "frozen"
    # One of Optuna's trials. Trial 0 is base.
    TRIAL = "trial"
    # A finalist again, on another fold or seed.
    CONFIRM = "confirm"
    # The winner or base, trained to be delivered.
    FINAL = "final"


class State(StrEnum):
    """How a run ended."""

    RUNNING = "running"
    COMPLETE = "complete"
    PRUNED = "pruned"
    # Ended by the time budget. It says nothing about its config, and runs again when there is more time.
    CUT = "cut"
    FAILED = "failed"


class Evidence(StrEnum):
    """The rows on which a verdict compares the winner with base."""

    TEST = "test"
    FOLDS = "folds"
    SEEDS = "seeds"
    # The one dev score of each, which has no interval.
    DEV = "dev"


@dataclass(frozen=True)
class Outcome:
    """All that is known of a run once it has ended."""

    state: State
    history: list[Evaluation] = field(default_factory=list)
    resolved: Resolved | None = None
    calibration: Calibration | None = None
    # Of a screen, best first.
    variants: list[Variant] = field(default_factory=list)
    # How many of the data's rows it was trained on.
    rows: int = 0
    reason: str = ""
    # The failure lies in the values tried, and not in the machine or the code.
    values_at_fault: bool = False
    seconds: float = 0.0
    examples_per_second: float | None = None
    worker: str = ""
    # The worker's clock at the first training step and at the last evaluation.
    began: float = 0.0
    ended: float = 0.0
    # The driver's clock when it was recorded, and the study's running time by then.
    recorded: float = 0.0
    study_seconds: float = 0.0


def short_name(encoder: str) -> str:
    return Path(encoder).name


@dataclass(frozen=True)
class Run:
    """One job that a stage asked for. Its name is unique in the study, and part of the stored format."""

    kind: Kind
    name: str
    base: RunConfig
    # How its config differs from base's.
    point: Point
    # Of a trial.
    number: int | None = None
    # The name of the candidate that a confirming or final run repeats.
    repeats: str | None = None
    fold: int | None = None
    latency_ms: float | None = None
    outcome: Outcome | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """Its point, and what a screen found best."""
        return {**self.point, **(self.outcome.variants[0].settings if self.outcome and self.outcome.variants else {})}

    @cached_property
    def config(self) -> RunConfig:
        """What was asked."""
        return self.base.replace(self.settings)

    @cached_property
    def exact_config(self) -> RunConfig:
        """With what its machine made of that."""
        resolved = self.outcome and self.outcome.resolved
        return self.config.replace(resolved.settings()) if resolved else self.config

    @property
    def is_base(self) -> bool:
        return self.number == 0

    @property
    def is_for_base(self) -> bool:
        return self.repeats == BASE

    @property
    def file_stem(self) -> str:
        return re.sub(r"[^\w.]+", "-", self.name)

    @property
    def state(self) -> State:
        return self.outcome.state if self.outcome else State.RUNNING

    @property
    def goal(self) -> Goal:
        assert self.base.train.metric is not None
        return Goal(self.base.train.metric, self.base.train.ranks_by_smooth or self.kind is Kind.SCREEN)

    @cached_property
    def best(self) -> Evaluation | None:
        """The evaluation whose weights it keeps. A failed run has none, however well it began."""
        history = self.outcome.history if self.outcome and self.state is not State.FAILED else []
        scored = [evaluation for evaluation in history if evaluation.metrics]
        if not scored:
            return None
        return scored[-1] if self.config.has_kernel_head else self.goal.best(scored)

    @property
    def score(self) -> float | None:
        return self.best.metrics[self.goal.metric] if self.best else None

    @property
    def smooth(self) -> float | None:
        return self.best.smooth if self.best else None

    @cached_property
    def merit(self) -> Merit:
        return self.goal.merit(self.best) if self.best else WORST

    @property
    def seconds(self) -> float:
        return self.outcome.seconds if self.outcome else 0.0


@dataclass(frozen=True)
class Choice:
    """The choose stage's result, valid while the study's `basis` is unchanged."""

    basis: str
    winner: str
    # For each finalist, the names of the runs that confirmed it, round by round.
    rounds: dict[str, list[str]] = field(default_factory=dict)
    # Why it was made with fewer runs than were wanted, if it was.
    remark: str = ""


@dataclass(frozen=True)
class Gain:
    """The winner's advantage over base."""

    value: float
    evidence: Evidence
    interval: tuple[float, float] | None = None
    # The least gain that remains when any one row is left out, and whether its interval still lies above zero.
    without_one_row: float | None = None
    is_robust: bool = True

    @classmethod
    def of(cls, difference: Difference, evidence: Evidence, contenders: int = 1) -> "Gain":
        found = difference.judged(contenders)
        return cls(found.value, evidence, found.interval, found.without_one_row, found.is_robust)


@dataclass(frozen=True)
class Conclusion:
    """The end of a study."""

    choice: Choice
    # The name of the run whose weights are in `model/`.
    delivered: str
    # None where base has no complete run to compare with.
    gain: Gain | None
    test: dict[str, float] | None = None
    base_test: dict[str, float] | None = None
    advice: list[str] = field(default_factory=list)
