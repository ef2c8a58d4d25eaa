"""What a study remembers of its runs, its choice and its end. Plain data, stored as JSON."""

import re
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from cls_core.config.schema import Resolved, RunConfig
from cls_core.prediction.comparing import Comparison
from cls_core.scoring.problem import Calibration
from cls_core.scoring.uncertainty import Gain
from cls_core.training.record import Evaluation, Goal, LearningCurve, Merit, Variant
from tune.study.space import Point

BASE = "trial 0"
WORST: Merit = (float("-inf"), float("-inf"))


class State(StrEnum):
    """How a run ended."""

    RUNNING = "running"
    COMPLETE = "complete"
    PRUNED = "pruned"
    # Ended for lack of time. It says nothing about its config, and goes on when there is more.
    CUT = "cut"
    FAILED = "failed"


class Evidence(StrEnum):
    """The rows on which a verdict compares the winner with base."""

    TEST = "test"
    FOLDS = "folds"
    SEEDS = "seeds"
    # Those of dev, which also picked the winner.
    DEV = "dev"


@dataclass(frozen=True)
class Policy:
    """How a study treats a run."""

    # Its dev score makes it a candidate for the winner.
    may_win: bool = False
    # The pruner may end it, and so may a pace that leaves no time for the delivery.
    prunable: bool = False
    # `if_best` keeps them while it is among the best of its kind.
    keeps_weights: Literal["never", "if_best", "always"] = "never"
    # When it is cut it leaves its state, from which a later run can go on.
    keeps_state: bool = False
    # It is the beginning of a longer run, and so leaves its state at its end.
    is_continued: bool = False
    # If it fails, the study's next start asks for it again.
    is_retried: bool = False
    # It only informs the choice, and is cut once that is made.
    ends_with_choice: bool = False
    # Its frozen features also show how the score grows with the rows.
    measures_curve: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """The state that a run has left."""

    run: str
    # The share of its steps that were done.
    progress: float


@dataclass(frozen=True)
class Outcome:
    """All that is known of a run once it has ended."""

    state: State
    history: list[Evaluation] = field(default_factory=list)
    resolved: Resolved | None = None
    calibration: Calibration | None = None
    # Of a screen, best first.
    variants: list[Variant] = field(default_factory=list)
    curve: LearningCurve | None = None
    # How many of the data's rows it was trained on.
    rows: int = 0
    reason: str = ""
    # The failure lies in the values tried, and not in the machine or the code.
    values_at_fault: bool = False
    seconds: float = 0.0
    examples_per_second: float | None = None
    worker: str = ""
    # Of a GPU that it had to itself: the share of its memory, and of its time, that it took.
    gpu_load: tuple[float, float] | None = None
    # The share of its steps that were done, if it left its state.
    saved_at: float | None = None
    # The worker's clock at its first training step, and at its end.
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

    # What tables call runs like it, such as `trial`. Nothing else may depend on it.
    kind: str
    name: str
    base: RunConfig
    # How its config differs from base's.
    point: Point
    policy: Policy = Policy()
    # Of one of Optuna's trials. Trial 0 is base.
    number: int | None = None
    # Whether Optuna drew its point, which base's and a start point's is not.
    is_drawn: bool = False
    # The name of the candidate that it trains again.
    repeats: str | None = None
    # Its rows are those of its config, unless it has a fold, or screens a sample by leave-one-out.
    fold: int | None = None
    is_screen: bool = False
    # It is scored on only so many of the dev rows.
    dev_rows: int | None = None
    # How many of the workers' slots it takes: as threads on one machine's cores, and otherwise as a group of workers.
    slots: int = 1
    continues: Checkpoint | None = None
    latency_ms: float | None = None
    # The study's running time when it was handed out.
    study_seconds: float = 0.0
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
        """The config with the device, precision and threads that the worker chose."""
        resolved = self.outcome and self.outcome.resolved
        return self.config.replace(resolved.settings()) if resolved else self.config

    @property
    def is_base(self) -> bool:
        return self.number == 0

    @property
    def trains_on_dev(self) -> bool:
        return self.config.data.fold_dev

    @property
    def encoder(self) -> str | None:
        return getattr(self.config.model, "name", None)

    @property
    def label(self) -> str:
        """A trial's number, or any other run's name."""
        return self.name if self.number is None else str(self.number)

    @property
    def file_stem(self) -> str:
        return re.sub(r"[^\w.]+", "-", self.name)

    @property
    def state(self) -> State:
        return self.outcome.state if self.outcome else State.RUNNING

    @cached_property
    def goal(self) -> Goal:
        goal = Goal.of(self.config, str(self.base.train.metric))
        return replace(goal, smooth=True) if self.is_screen else goal

    @cached_property
    def best(self) -> Evaluation | None:
        """The evaluation whose weights it keeps, if that has scores. A failed run has none, however well it began."""
        history = self.outcome.history if self.outcome and self.state is not State.FAILED else []
        return best if history and (best := self.goal.best(history)).metrics else None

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
    def reason(self) -> str:
        return self.outcome.reason if self.outcome else ""

    @property
    def rows(self) -> int:
        """How many of the data's rows it was trained on, or 0 if it has had no evaluation."""
        return self.outcome.rows if self.outcome else 0

    @property
    def steps(self) -> int:
        """Up to its last evaluation."""
        return self.outcome.history[-1].step if self.outcome and self.outcome.history else 0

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
class Conclusion:
    """The end of a study."""

    choice: Choice
    # The candidate whose model is delivered. It is the chosen one, unless that has no model fit to deliver.
    winner: str
    # The name of the run whose weights are in `model/`.
    delivered: str
    # None where base has no run to compare with.
    gain: Gain | None = None
    evidence: Evidence = Evidence.DEV
    # The name of base's run on the same rows as the delivered one.
    yardstick: str | None = None
    test: dict[str, float] | None = None
    base_test: dict[str, float] | None = None
    # The metrics of always giving the commonest answer: on test or, without it, on dev.
    baseline: dict[str, float] | None = None
    # With the delivered model of the study that this one started from, and the split that they were compared on.
    earlier: Comparison | None = None
    earlier_split: str = ""
    advice: list[str] = field(default_factory=list)
    # False once a run that it had to do without is to be tried again.
    is_current: bool = True
