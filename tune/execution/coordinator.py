"""Decides what runs next and records what comes back. It knows nothing of Ray."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Protocol

from cls_core.config.schema import RunConfig
from cls_core.runtime.errors import WorkFailed
from cls_core.training.memory import with_smaller_batches
from cls_core.training.record import Evaluation
from tune.execution.jobs import Job, Report
from tune.planning.plan import Plan, data_key
from tune.planning.resources import Node, Placement
from tune.stages.agenda import Agenda
from tune.stages.choose import save_outcomes
from tune.stages.latency import latency_of
from tune.stages.pruning import progress_curve, should_prune
from tune.stages.sampling import Proposer
from tune.study.record import Study
from tune.study.runs import Outcome, Run, State

_MAX_ATTEMPTS = 3
_FAILURES_BEFORE_GIVING_UP = 4
_CLOCK_SAVE_SECONDS = 10


@dataclass
class Attempt:
    run: Run
    config: RunConfig
    history: list[Evaluation] = field(default_factory=list)


class Listener(Protocol):
    def on_progress(self, attempt: Attempt) -> None: ...

    def on_finish(self, run: Run) -> None: ...

    def on_note(self, note: str) -> None: ...


class Coordinator:
    def __init__(
        self, plan: Plan, agenda: Agenda, placement: Placement, nodes: Sequence[Node], listeners: Sequence[Listener]
    ) -> None:
        self.plan, self.agenda, self.placement, self.listeners = plan, agenda, placement, listeners
        self.study, self.weights = agenda.study, agenda.weights
        self.proposer = Proposer(self.study, plan.simplest, partial(latency_of, plan=plan, study=self.study))
        self.room = placement.slots(nodes)
        self.running: dict[str, Attempt] = {}
        self._deaths: Counter[str] = Counter()
        self._waiting = [self._attempt(trial) for trial in self.study.trials.values() if not trial.outcome]
        for attempt in self._waiting:
            self.study.share_with_sampler(attempt.run)

    def _attempt(self, run: Run) -> Attempt:
        settings = self.placement.run_settings(run.config.train)
        trial = self.study.trials[run.number]
        if run.seed is not None and trial.outcome:
            # What is confirmed is the config that would be delivered, with its smaller batch or early end.
            settings.update(
                {k: trial.config.flat()[k] for k in ("train.batch_size", "train.grad_accum", "train.stop_step")}
            )
        return Attempt(run, run.config.replace(settings))

    def _note(self, note: str) -> None:
        for listener in self.listeners:
            listener.on_note(note)

    def on_nodes(self, nodes: Sequence[Node]) -> None:
        self.room = self.placement.slots(nodes)
        if self.agenda.seconds - self.study.fact("seconds", 0) > _CLOCK_SAVE_SECONDS:
            self.study.remember("seconds", self.agenda.seconds)

    def _slots(self) -> int:
        # One request more than fits is what makes an autoscaler add a node.
        wanted = max(1, self.room + self.study.settings.wait_for_resources)
        return min(wanted, self.placement.parallel or wanted)

    def next_job(self, ticket: str) -> Job | None:
        """None if nothing can start now. With nothing running either, the work is over."""
        if len(self.running) >= self._slots():
            return None
        if self._waiting:
            attempt = self._waiting.pop(0)
        elif run := self._next_trial() or self._next_confirmation():
            attempt = self._attempt(run)
        else:
            return None
        self.running[ticket] = attempt
        for listener in self.listeners:
            listener.on_progress(attempt)
        run, bar = attempt.run, self.weights.merit_to_beat(attempt.run)
        return Job(attempt.config, data_key(attempt.config), run.seed is not None, bar, self.agenda.deadline)

    def _next_trial(self) -> Run | None:
        if not self.agenda.wants_new_trial():
            return None
        if not self.agenda.has_time_for_trial(self._slots()):
            reason = "The time budget allows no more trials."
        elif trial := self.proposer.start_next():
            return trial
        else:
            within = " within the latency limit" if self.study.settings.latency_limit else ""
            reason = f"The space is exhausted: it has no other distinct configuration{within}."
        self.agenda.close("trials", reason)
        self._note(reason)
        return None

    def _next_confirmation(self) -> Run | None:
        busy = [(attempt.run.number, attempt.run.seed) for attempt in self.running.values()]
        runs = self.agenda.confirmations(busy)
        if any(seed is None for _, seed in busy):
            # The best trials are not known yet, but base is compared in any case.
            runs = [run for run in runs if run.number == 0]
        left = self.agenda.seconds_left
        if runs and left is not None and left < self.study.trials[runs[0].number].seconds:
            self._close_confirmations()
            return None
        return runs[0] if runs else None

    def _close_confirmations(self) -> None:
        if not self.agenda.why_closed("confirmations"):
            self.agenda.close("confirmations", "The time budget ended before every confirmation run.")

    def on_report(self, ticket: str, report: Report) -> bool:
        """Whether the job goes on."""
        attempt = self.running[ticket]
        run, history = attempt.run, attempt.history
        if report.evaluation is None:
            self._finish(ticket, "failed", report.failure, report)
            return False
        if history and report.evaluation.step <= history[-1].step:
            history.clear()  # it started over with smaller batches
        history.append(report.evaluation)
        if not report.done:
            if run.seed is None and run.number and self._is_weak(attempt):
                self._finish(ticket, "pruned", "", report)
                return False
            for listener in self.listeners:
                listener.on_progress(attempt)
            return True
        was_cut = report.facts["used"]["train.stop_step"] != attempt.config.train.stop_step
        if was_cut and run.seed is not None:
            # A shortened run would bias the comparison.
            del self.running[ticket]
            self._close_confirmations()
        else:
            self._finish(ticket, "complete", "cut short by the time budget" if was_cut else "", report)
        return False

    def _is_weak(self, attempt: Attempt) -> bool:
        study, run = self.study, attempt.run

        def competes(other: Run) -> bool:
            # On a latency front, a fast model competes only with those that are at least as fast.
            limit = run.latency_ms if study.settings.seeks_front else study.settings.latency_limit
            return other.seed is None and other.number != run.number and (other.latency_ms or 0) <= (limit or 0)

        rivals = chain(
            (trial.curve for trial in study.trials.values() if competes(trial)),
            (progress_curve(other.history, run.metric) for other in self.running.values() if competes(other.run)),
        )
        return should_prune(study.settings.pruner, attempt.history, run.metric, rivals)

    def on_death(self, ticket: str, cause: str, out_of_memory: bool) -> None:
        attempt = self.running.get(ticket)
        if attempt is None:
            return
        run, config = attempt.run, attempt.config
        self._deaths[run.name] += 1
        if self._deaths[run.name] >= _MAX_ATTEMPTS:
            reason = f"Its worker died {_MAX_ATTEMPTS} times: {cause}"
            self._finish(ticket, "failed", reason, Report(None, True, {}, reason, values_at_fault=out_of_memory))
            return
        if out_of_memory:
            config = with_smaller_batches(config, len(self.plan.dataset(config).train)) or config
        del self.running[ticket]
        self._waiting.append(Attempt(run, config))
        self._note(f"The worker of {run.name} died, so it will run again: {cause}")

    def _finish(self, ticket: str, state: State, reason: str, report: Report) -> None:
        attempt = self.running.pop(ticket)
        facts = {**report.facts, "recorded": time.time(), "study_seconds": self.agenda.seconds}
        run = replace(attempt.run, outcome=Outcome(state, attempt.history, reason=reason, **facts))
        # Files first: a run that is on record always has them.
        if report.files:
            self.weights.store(run, report.files)
        if report.dev_outcomes:
            save_outcomes(self.study, run, report.dev_outcomes)
        self.study.finish(run, steer_away=report.values_at_fault)
        self.study.remember("seconds", self.agenda.seconds)
        self.weights.tidy()
        for listener in self.listeners:
            listener.on_finish(run)
        finished = self.study.finished()
        # A trial that is training well must not be thrown away because quick failures overtook it.
        has_hope = any(other.history or other.run.number == 0 for other in self.running.values())
        if len(finished) >= _FAILURES_BEFORE_GIVING_UP and not has_hope:
            give_up_if_all_failed(self.study)


def give_up_if_all_failed(study: Study) -> None:
    finished = study.finished()
    if finished and all(trial.state == "failed" for trial in finished):
        study.remember("gave_up", True)
        reasons = Counter(trial.outcome.reason for trial in finished if trial.outcome)
        raise WorkFailed(f"All {len(finished)} trial(s) so far failed. {reasons.most_common(1)[0][0]}")
