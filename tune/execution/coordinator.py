"""Turns the stages' runs into jobs, and records what comes back. It knows no stage by name, and nothing of Ray."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Protocol

from cls_core.config.schema import RunConfig
from cls_core.runtime.errors import WorkFailed
from cls_core.runtime.files import write_file
from cls_core.training.memory import with_smaller_batches
from cls_core.training.record import Evaluation
from tune.execution.jobs import Job, Report
from tune.planning.plan import data_key
from tune.planning.resources import Node, Placement
from tune.stages.agenda import Agenda
from tune.stages.pruning import Curve, curve_of, progress_curve, should_prune
from tune.study.record import Study
from tune.study.runs import Kind, Outcome, Run, State

_MAX_ATTEMPTS = 3
_FAILURES_BEFORE_GIVING_UP = 4
_CLOCK_SAVE_SECONDS = 10
_TOO_SLOW = "slower than estimated, with too little time left"


@dataclass
class Attempt:
    """A run that a worker has, with the config that it was given and its evaluations so far."""

    run: Run
    config: RunConfig
    history: list[Evaluation] = field(default_factory=list)


class Listener(Protocol):
    """Follows a search, as the terminal and MLflow do."""

    def on_progress(self, attempt: Attempt) -> None: ...

    def on_finish(self, run: Run) -> None: ...

    def on_note(self, note: str) -> None: ...


class Coordinator:
    """An executor asks it for jobs, each under a ticket of its own, and hands it the reports."""

    def __init__(
        self,
        agenda: Agenda,
        placement: Placement,
        nodes: Sequence[Node],
        listeners: Sequence[Listener] = (),
        owns_machine: bool = False,
    ) -> None:
        """With `owns_machine`, a last run may take the cores that no other run will need."""
        self.agenda, self.placement, self.listeners = agenda, placement, listeners
        self.plan, self.study, self.weights = agenda.plan, agenda.study, agenda.weights
        self.running: dict[str, Attempt] = {}
        self._owns_machine = owns_machine
        self._deaths: Counter[str] = Counter()
        self._curves: dict[str, Curve] = {}
        # The stages are not asked again until something has changed, since an executor asks many times a second.
        self._is_stalled = False
        self._told_of_gpu = False
        self.room = 0
        self.on_nodes(nodes)
        self._waiting = list(map(self._attempt, self.study.unfinished()))

    def _attempt(self, run: Run) -> Attempt:
        settings = self.placement.run_settings(run.config.train)
        if run.repeats:
            # A batch that was too large once would be again.
            before = self.study.runs[run.repeats].exact_config.train
            settings.update({"train.batch_size": before.batch_size, "train.grad_accum": before.grad_accum})
        is_alone = self._owns_machine and not self.running and self.study.choice() is not None
        if is_alone and not run.is_for_base and not run.config.train.threads:
            settings["train.threads"] = max(1, int(self.placement.cpu * self.agenda.slots))
        return Attempt(run, run.config.replace(settings))

    def _note(self, note: str) -> None:
        for listener in self.listeners:
            listener.on_note(note)

    def _note_idle_gpu(self, outcome: Outcome) -> None:
        if self.placement.gpu and outcome.resolved and outcome.resolved.device == "cpu" and not self._told_of_gpu:
            self._told_of_gpu = True
            self._note(f"The worker {outcome.worker} was given a GPU but trained on its CPU: its torch sees no CUDA.")

    def on_nodes(self, nodes: Sequence[Node]) -> None:
        self.room = self.placement.slots(nodes)
        # One request more than fits is what makes an autoscaler add a node.
        wanted = max(1, self.room + self.study.settings.wait_for_resources)
        self.agenda.slots = min(wanted, self.placement.parallel or wanted)
        if self.agenda.seconds - self.study.header.seconds > _CLOCK_SAVE_SECONDS:
            self.study.update(seconds=self.agenda.seconds)

    def _used_slots(self) -> float:
        threads = (attempt.config.train.threads or 1 for attempt in self.running.values())
        return sum(max(1, count // max(self.placement.cpu, 1)) if self._owns_machine else 1 for count in threads)

    def next_job(self, ticket: str) -> Job | None:
        """None if nothing can start now. With nothing running either, the work is over."""
        if self._used_slots() >= self.agenda.slots or (self._is_stalled and not self._waiting):
            return None
        if self._waiting:
            attempt = self._waiting.pop(0)
        elif run := self.agenda.start_next():
            attempt = self._attempt(run)
        else:
            self._is_stalled = True
            return None
        others = chain(self.study.runs.values(), (other.run for other in self.running.values()))
        is_first = not self.running and not any(run.best for run in others)
        self.running[ticket], run = attempt, attempt.run
        for listener in self.listeners:
            listener.on_progress(attempt)
        return Job(
            attempt.config,
            data_key(attempt.config),
            self.weights.merit_to_beat(run),
            self.agenda.deadline,
            must_give_a_model=is_first,
            fold=None if run.fold is None else self.plan.folds[run.fold],
            screen=self.plan.pinned if run.kind is Kind.SCREEN else None,
        )

    def on_report(self, ticket: str, report: Report) -> bool:
        """Whether the job goes on."""
        attempt, outcome = self.running[ticket], report.outcome
        attempt.history = outcome.history or attempt.history
        if outcome.state is State.RUNNING:
            is_slow = self.agenda.would_overrun(attempt.run, outcome)
            if not is_slow and not self._is_weak(attempt):
                for listener in self.listeners:
                    listener.on_progress(attempt)
                return True
            reason = _TOO_SLOW if is_slow else ""
            report = replace(report, outcome=replace(outcome, state=State.PRUNED, reason=reason))
        self._finish(ticket, report)
        return False

    def _is_weak(self, attempt: Attempt) -> bool:
        study, run = self.study, attempt.run
        if run.kind is not Kind.TRIAL or run.is_base:
            return False

        def competes(other: Run) -> bool:
            # On a latency front, a fast model competes only with those that are at least as fast.
            limit = run.latency_ms if study.settings.seeks_front else study.settings.latency_limit
            return other.kind is Kind.TRIAL and other.name != run.name and (other.latency_ms or 0) <= (limit or 0)

        ended = [trial for trial in study.finished() if trial.state is not State.CUT]
        self._curves.update({trial.name: curve_of(trial) for trial in ended if trial.name not in self._curves})
        rivals = chain(
            (self._curves[trial.name] for trial in ended if competes(trial)),
            (progress_curve(other.history, run.goal) for other in self.running.values() if competes(other.run)),
        )
        return should_prune(study.settings.pruner, attempt.history, run.goal, rivals)

    def on_death(self, ticket: str, cause: str, out_of_memory: bool) -> None:
        attempt = self.running.get(ticket)
        if attempt is None:
            return
        run, config = attempt.run, attempt.config
        self._deaths[run.name] += 1
        if self._deaths[run.name] >= _MAX_ATTEMPTS:
            reason = f"Its worker died {_MAX_ATTEMPTS} times: {cause}"
            self._finish(ticket, Report(Outcome(State.FAILED, reason=reason, values_at_fault=out_of_memory)))
            return
        if out_of_memory:
            config = with_smaller_batches(config, len(self.plan.dataset(config).train)) or config
        del self.running[ticket]
        self._waiting.append(Attempt(run, config))
        self._note(f"The worker of {run.name} died, so it will run again: {cause}")

    def _finish(self, ticket: str, report: Report) -> None:
        attempt, study, self._is_stalled = self.running.pop(ticket), self.study, False
        clock: dict[str, Any] = {"recorded": time.time(), "study_seconds": self.agenda.seconds}
        run = replace(attempt.run, outcome=replace(report.outcome, history=attempt.history, **clock))
        # Files first: a run that is on record always has them.
        self.weights.drop_outcomes(run, "test")
        if report.files:
            self.weights.store(run, report.files)
        if report.predictions:
            self.weights.save_outcomes(run, report.predictions)
        if report.traceback:
            write_file(study.traceback_path(run), report.traceback.encode())
        self._note_idle_gpu(report.outcome)
        study.put(run)
        study.update(seconds=self.agenda.seconds)
        self.weights.tidy()
        for listener in self.listeners:
            listener.on_finish(run)
        # A trial that is training well must not be thrown away because quick failures overtook it.
        has_hope = any(other.history or other.run.is_base for other in self.running.values())
        if len(study.finished()) >= _FAILURES_BEFORE_GIVING_UP and not has_hope:
            give_up_if_all_failed(study)


def give_up_if_all_failed(study: Study) -> None:
    ended = [run for run in study.runs.values() if run.outcome]
    if ended and all(run.state is State.FAILED for run in ended):
        study.update(gave_up=True)
        reason = Counter(run.outcome.reason for run in ended if run.outcome).most_common(1)[0][0]
        path = study.traceback_path(ended[0])
        details = f"\nThe tracebacks are in {path.parent}." if path.parent.exists() else ""
        raise WorkFailed(f"All {len(ended)} trial(s) so far failed. {reason}{details}")
