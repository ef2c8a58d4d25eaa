"""What a study remembers of its runs. Plain data, stored as JSON."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from cls_core.config.schema import RunConfig
from cls_core.training.record import Evaluation, best_evaluation, merit
from tune.stages.pruning import Curve, progress_curve
from tune.study.space import Point

State = Literal["complete", "pruned", "failed"]
# The settings that are only known once a run has ended.
USED_KEYS = (
    "train.precision",
    "train.threads",
    "train.device",
    "train.batch_size",
    "train.grad_accum",
    "train.stop_step",
)


@dataclass(frozen=True)
class Outcome:
    state: State
    history: list[Evaluation] = field(default_factory=list)
    # Settings that were decided where it ran: precision, threads, a smaller batch, an early end.
    used: dict[str, Any] = field(default_factory=dict)
    reason: str = ""
    seconds: float = 0.0
    examples_per_second: float | None = None
    device: str = ""
    worker: str = ""
    # The worker's clock at the first training step and at the last evaluation.
    began: float = 0.0
    ended: float = 0.0
    # The driver's clock when it was recorded, and the study's running time by then.
    recorded: float = 0.0
    study_seconds: float = 0.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Outcome":
        return cls(**{**stored, "history": [Evaluation(**evaluation) for evaluation in stored["history"]]})


@dataclass(frozen=True)
class Run:
    """A trial or, with a `seed`, a confirmation run of that trial."""

    number: int
    base: RunConfig
    point: Point
    outcome: Outcome | None = None
    seed: int | None = None
    latency_ms: float | None = None

    @cached_property
    def config(self) -> RunConfig:
        seed = {} if self.seed is None else {"train.seed": self.seed}
        return self.base.replace({**self.point, **seed, **(self.outcome.used if self.outcome else {})})

    @property
    def name(self) -> str:
        return f"trial {self.number}" + ("" if self.seed is None else f", seed {self.seed}")

    @property
    def state(self) -> str:
        return self.outcome.state if self.outcome else "running"

    @property
    def metric(self) -> str:
        assert self.base.train.metric is not None
        return self.base.train.metric

    @cached_property
    def best(self) -> Evaluation | None:
        """A failed run has no score, however well it began."""
        scored = self.outcome is not None and self.outcome.state != "failed" and self.outcome.history
        return best_evaluation(self.outcome.history, self.metric) if scored and self.outcome else None

    @property
    def score(self) -> float | None:
        return self.best.metrics[self.metric] if self.best else None

    @cached_property
    def merit(self) -> tuple[float, float]:
        return merit(self.best.metrics, self.metric) if self.best else (float("-inf"), float("-inf"))

    @cached_property
    def curve(self) -> Curve:
        history = self.outcome.history if self.outcome and self.best else []
        return progress_curve(history, self.metric, complete=self.state == "complete")

    @property
    def seconds(self) -> float:
        return self.outcome.seconds if self.outcome else 0.0


@dataclass(frozen=True)
class Conclusion:
    """The end of a study, valid while its `basis` is unchanged."""

    basis: str
    winner: int
    # The trial with the best single score at the time.
    top: int
    # Each confirmed trial's dev scores, by seed.
    confirmed: list[dict[str, Any]]
    # The winner's advantage over base, and its 95% interval.
    gain: float | None
    interval: list[float] | None
    test: dict[str, float] | None = None
    advice: list[str] = field(default_factory=list)
