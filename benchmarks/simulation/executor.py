"""An executor whose workers look their training up in a world, and whose clock jumps from report to report."""

import heapq
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.simulation.world import World
from cls_core.runtime.device import Runtime
from cls_core.runtime.files import json_bytes
from cls_core.scoring.problem import UNCALIBRATED, HeldOut
from cls_core.tasks.saved_model import MANIFEST, METRICS
from cls_core.training.frozen import Cache
from cls_core.training.order import steps_per_epoch
from cls_core.training.record import Evaluation, Variant
from tune.execution.coordinator import Coordinator
from tune.execution.jobs import ErrandJob, Job, Report
from tune.execution.worker import Worker
from tune.planning.costs import CORE_SPEED, step_count
from tune.planning.resources import Node
from tune.study.record import Study
from tune.study.runs import Outcome, Run, State

# A real run looks at the clock before every batch. This many times for each evaluation is about as good.
_TICKS = 25
# Bytes a second within a machine and between machines. They are guesses, and on purpose not the budget's own.
_BUS, _NETWORK = 1.5e10, 2e9


@dataclass(frozen=True)
class Hardware:
    """`speed` is in CPU cores with bf16. Only one machine's CPUs can pool their cores and share a cache."""

    slots: int
    speed: float = 1.0
    is_gpu: bool = False
    is_local: bool = True
    # The share of a card's memory that a trial is measured to take. Left out, nothing is, and no card is shared.
    gpu_memory: float | None = None

    def nodes(self) -> list[Node]:
        """A cluster's machines have eight slots each."""
        size = self.slots if self.is_local else min(self.slots, 8)
        return [Node("simulated", *((4 * size, size) if self.is_gpu else (size, 0)))] * (self.slots // size)


@dataclass(frozen=True)
class Faults:
    """Each function is asked once for every job."""

    # The seconds that a new worker takes to start.
    start: Callable[[], float] = lambda: 10.0
    dies: Callable[[Run], bool] = lambda run: False
    raises: Callable[[Run], bool] = lambda run: False


class _Training:
    """Stands for a `Trainer`, and for the `ShrinkingRun` around it."""

    resolved, was_stopped, examples_per_second = None, False, 1.0
    runtime = Runtime.choose("cpu", "fp32")

    def __init__(self, worker: "_Worker", state: dict[str, Any] | None) -> None:
        self.worker, self.trainer, self.job, self.world = worker, self, worker.job, worker.world
        config, rows = self.job.run.config, self.job.rows
        self.data_rows, early = len(rows.trained), len(rows.trained) - len(rows.late)
        self._epoch = steps_per_epoch(config.train, early) if config.takes_steps else _TICKS
        self.total_steps = config.train.max_steps or self._epoch * (config.train.epochs if config.takes_steps else 1)
        self.last_step = step_count(config, early) or self.total_steps
        self.step = state["step"] if state else 0
        self.history = [Evaluation(**evaluation) for evaluation in state["history"]] if state else []
        seconds, self.use = worker.executor.seconds(self.job, self.step)
        self._seconds = seconds / (self.last_step - self.step)
        self._held: dict[int, Any] = {}

    @property
    def has_stepped(self) -> bool:
        return self.step > 0 and self.job.config.takes_steps

    @property
    def done(self) -> bool:
        return self.step >= self.last_step

    def stop_here(self) -> None:
        self.last_step, self.was_stopped = self.step, True

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "history": list(map(vars, self.history))}

    def _predictions(self, step: int) -> Any:
        job = self.job
        rows = job.rows.trained if job.run.is_screen else job.rows.scored
        if step not in self._held:
            score = self.world.score(job.run.config, job.rows, step / self.total_steps)
            self._held[step] = self.world.predictions(job.run.config, score, rows) if len(rows) else None
        return self._held[step]

    def advance(self, on_step: Callable[[Any], None]) -> None:
        between = self._epoch if self.job.config.train.evals_per_epoch else self.last_step
        due = min((self.step // between + 1) * between, self.last_step)
        stride = math.ceil((due - self.step) / _TICKS)
        while self.step < min(due, self.last_step):
            self.worker._on_batch()
            self.worker.now += self._seconds * (steps := min(stride, due - self.step))
            self.step += steps
            if self.job.config.takes_steps:
                on_step(self)
        metrics, smooth, job = {}, None, self.job
        if (found := self._predictions(self.step)) and (job.rows.scores_dev or self.done):
            dataset = self.world.plan.dataset(job.run.config)
            targets = dataset.known.targets[job.rows.trained if job.run.is_screen else job.rows.scored]
            metrics, smooth = dataset.problem.score(found, targets), float(found.brier_scores.mean())
        self.history.append(
            Evaluation(self.step, self.total_steps, self.step / self._epoch, 0.0, metrics, False, smooth)
        )
        if job.run.is_screen:
            self.worker._note(variants=[Variant({}, metrics, smooth or 0, self._seconds * _TICKS / self.data_rows)])

    def held_out(self) -> HeldOut | None:
        found = self._predictions(self.job.run.goal.best(self.history).step)
        return found and HeldOut(found, None, None, UNCALIBRATED)


class _Worker(Worker):
    """The real worker, with a clock of its own that runs ahead to its next report."""

    def __init__(self, job: Job, executor: "Simulated", now: float) -> None:
        super().__init__(job, {}, Cache(), clock=lambda: self.now)
        self.executor, self.world, self.now = executor, executor.world, now

    def start(self, state: dict[str, Any] | None) -> Any:
        if self.executor.faults.raises(self.job.run):
            raise RuntimeError("a simulated fault")
        return _Training(self, state)

    def curve(self, trainer: Any) -> None:
        """There are no features to measure one on."""

    def _end(self, trainer: Any) -> Report:
        memory = self.executor.hardware.gpu_memory
        self._note(gpu_load=(memory, trainer.use) if memory and self.job.config.takes_steps else None)
        return super()._end(trainer)

    def model_files(self, trainer: Any) -> dict[str, bytes]:
        """They tell whose model it is, and what it has seen."""
        facts = {
            "run": self.job.run.name,
            "rows": trainer.data_rows,
            "is_whole": not trainer.was_stopped,
            "at": self.now,
        }
        return {METRICS: json_bytes(facts), MANIFEST: b"{}"}


@dataclass
class Simulated:
    """Give it to `run_stages`."""

    world: World
    hardware: Hardware
    faults: Faults = field(default_factory=Faults)
    now: float = 0.0
    # When the first job reached a worker and the last run ended, and for how long all slots together were at work.
    first_start: float = math.inf
    last_end: float = 0.0
    busy: float = 0.0
    workers_started: int = 0
    forms_groups: bool = True
    _frozen_rows: dict[Any, int] = field(default_factory=dict)
    _trials_per_card: float = 1.0

    @property
    def is_local(self) -> bool:
        return self.hardware.is_local

    def clock(self) -> float:
        return self.now

    @contextmanager
    def session(self) -> Iterator[list[Node]]:
        yield self.hardware.nodes()

    def seconds(self, job: Job, steps_done: int) -> tuple[float, float]:
        """With the share of them in which a GPU is at work."""
        run, rows, members, hardware = job.run, len(job.rows.trained), job.group.size, self.hardware
        if not run.config.takes_steps and self.is_local and members == 1:
            known = rows if run.is_screen else len(self.world.plan.dataset(run.config).known)
            key = run.encoder, run.config.data.sample_rows
            cached, self._frozen_rows[key] = self._frozen_rows.get(key, 0), known
            if cached >= rows:
                return 0.5, 0
        parts, steps = members if hardware.is_gpu else job.config.train.threads * members, step_count(run.config, rows)
        # Amdahl's law, for threads and members alike.
        computing = self.world.core_seconds(run.config, job.rows, steps_done, members == 1) * (0.2 + 0.8 / parts)
        computing /= hardware.speed
        sent = (members > 1) * 8 * self.world.plan.cost(run.config).trained_parameters
        # On a GPU, launching a step's kernels takes its time however little they do.
        per_step = 0.03 * hardware.is_gpu + sent / (_BUS if hardware.slots <= 8 else _NETWORK)
        seconds = computing + 1.5 * hardware.is_gpu + per_step * max(steps - steps_done, 0)
        return max(seconds, computing * self._trials_per_card), computing / seconds

    def _errand(self, job: ErrandJob) -> tuple[float, Report]:
        """The model's files say whose it is."""
        facts = (job.folder / METRICS).read_bytes() if job.folder else job.files[METRICS].tobytes()
        plan, name = self.world.plan, json.loads(facts)["run"]
        seconds = plan.cost(job.config).work_per_row * len(job.test) / CORE_SPEED / self.hardware.speed
        predictions = self.world.on_test(Study(plan.name).runs[name])
        return 1 + seconds, Report(Outcome(State.COMPLETE), predictions=predictions)

    def run(self, coordinator: Coordinator, cache: Path) -> None:
        tickets, warm_workers, placement = map(str, count()), 0, coordinator.placement
        # Each running job's next event: its time, its ticket, and its report or None for its worker's death.
        events: list[tuple[float, str, Any]] = []
        workers: dict[str, tuple[_Worker, bool]] = {}

        def schedule(ticket: str) -> None:
            worker, is_doomed = workers[ticket]
            before, is_first = worker.now, worker.started is None
            report = worker.advance()
            if is_doomed and not is_first:
                worker.now, report = before + (worker.now - before) * self.world.random.random(), None
            heapq.heappush(events, (worker.now, ticket, report))

        while True:
            coordinator.on_nodes(self.hardware.nodes())
            if coordinator.placement != placement:
                placement, warm_workers, self._trials_per_card = coordinator.placement, 0, 1 / coordinator.placement.gpu
            while job := coordinator.next_job(ticket := next(tickets)):
                # A group's first member stands for all.
                if isinstance(job, Job) and job.group.rank:
                    continue
                size = job.group.size if isinstance(job, Job) else 1
                new, warm_workers = max(size - warm_workers, 0), max(warm_workers - size, 0)
                start = self.now + (self.faults.start() if new else 0.2)
                self.first_start, self.workers_started = min(self.first_start, start), self.workers_started + new
                if isinstance(job, Job):
                    workers[ticket] = _Worker(job, self, start), self.faults.dies(job.run)
                    schedule(ticket)
                else:
                    seconds, report = self._errand(job)
                    heapq.heappush(events, (start + seconds, ticket, report))
            if coordinator.is_idle or coordinator.cut_if_overdue():
                return
            self._pass_time(coordinator, events[0][0])
            if self.now < events[0][0]:
                continue
            _, ticket, report = heapq.heappop(events)
            if report is None:
                coordinator.on_death(ticket, "a simulated death", out_of_memory=False)
            elif coordinator.on_report(ticket, report):
                schedule(ticket)
            elif ticket not in coordinator.abandoned:
                warm_workers += workers[ticket][0].job.group.size if ticket in workers else 1

    def _pass_time(self, coordinator: Coordinator, until: float) -> None:
        """The driver looks at its clock at least every tenth of a second, which matters only near the deadline."""
        budget = coordinator.budget
        if coordinator.running and budget.limit and self.first_start < until:
            until = min(until, self.now + max(0.1, budget.limit - budget.seconds))
        at_work = [*(a.run for a in coordinator.running.values() if a.has_started), *coordinator.errands.values()]
        self.busy += (until - self.now) * sum(work.slots for work in at_work) / budget.slots
        self.now, self.last_end = until, until if coordinator.running else self.last_end
