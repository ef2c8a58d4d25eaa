"""Which finalist is really best, and is it better than base? Folds or fresh seeds, while the answer is open."""

from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np

from cls_core.config.own_metric import is_own
from cls_core.scoring.problem import ScoredRows
from cls_core.scoring.uncertainty import metric_scorer
from cls_core.training.record import Merit
from tune.delivery import leader
from tune.stages.agenda import Agenda, Stage
from tune.stages.contest import Contest
from tune.study.recipes import at_best_epoch
from tune.study.runs import Choice, Policy, Run, State

_FRESH_SEED_OFFSET = 1000
# How much of a frozen encoder's good or bad fit to a row is left after fine-tuning it.
_BIAS_KEPT = 0.6
_ROUND = Policy(ends_with_choice=True)


class Choose(Stage):
    """Proposes the rounds that the contest asks for, and then its winner."""

    kinds = ("confirm",)

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        # By encoder.
        self._biases: dict[str, np.ndarray] = {}

    def _dev_bias(self, run: Run) -> np.ndarray:
        """For each known row, how much better than usual it suits the run's encoder; zeros where that is unknown.

        One small dev set favours some encoder by chance. The screen has scored every row, and so shows by how much.
        """
        if (encoder := str(run.encoder)) not in self._biases:
            count = len(self.plan.dataset().known)
            screens = (screen for screen in self.study.ranked(self.study.screens) if screen.encoder == encoder)
            found = next(map(self.delivery.files.predictions, screens), None)
            if found is None or len(found.losses) != count or not self.plan.refits or len(self.plan.datasets) > 1:
                return np.zeros(count)
            self._biases[encoder] = _BIAS_KEPT * (found.brier_scores - found.brier_scores.mean())
        return self._biases[encoder]

    def _fair_merit(self, run: Run) -> Merit:
        bias = float(self._dev_bias(run)[self.plan.dataset().dev_rows].mean()) if run.goal.smooth else 0
        return run.merit[0] - bias, run.merit[1]

    def _finalists(self) -> dict[str, Run]:
        """Base first. A run that was cut short is never among them."""
        study, confirm, base = self.study, self.study.settings.confirm, self.study.base
        if choice := study.choice():
            return {name: study.runs[name] for name in choice.rounds}
        ranked = sorted((run for run in study.ranked() if not run.is_base), key=self._fair_merit, reverse=True)
        trials = [run for run in ranked if run.number]
        if self.plan.screen_picks_encoder:
            # Two trials on one encoder differ little, so a round tells more about the best trial of another.
            firsts = {trial.encoder: trial.name for trial in reversed(trials)}.values()
            trials.sort(key=lambda trial: trial.name not in firsts)
        best, rest = (trials[: study.settings.top], trials[study.settings.top :]) if confirm else ([], [])
        # Further ones only fill idle slots, so none may make a round longer.
        slowest = max(map(self.budget.needs, best), default=0)
        others = (run for run in rest if self.budget.needs(run) <= slowest)
        # The best frozen model and the best tuned one, each with the pool and without.
        unnumbered = {
            (run.config.takes_steps, run.config.pool_rows > 0): run for run in reversed(ranked) if not run.number
        }
        names = [
            run.name
            for run in (*best, *islice(others, self.budget.finalists - study.settings.top), *unnumbered.values())
        ]
        first = [base] if base and base.state is State.COMPLETE else []
        return {run.name: run for run in [*first, *(run for run in ranked if run.name in names)]}

    def _repeat(self, finalist: Run, index: int) -> Run:
        """Its run in a round, from 0."""
        fold = self.plan.round_folds[index - 1] if index else None
        if fold is not None:
            name, changes = f"fold {fold + 1} of {len(self.plan.folds)}", at_best_epoch(finalist)
        elif index and finalist.config.takes_steps:
            seed = (finalist.base.train.seed + _FRESH_SEED_OFFSET + index - 1) % 2**32
            name, changes = f"seed {seed}", {"train.seed": seed}
        else:
            return finalist  # without steps, every seed gives the same model
        point = {**finalist.settings, **changes}
        return Run(
            "confirm", f"{finalist.name}, {name}", finalist.base, point, _ROUND, repeats=finalist.name, fold=fold
        )

    def _stored(self, finalist: Run, index: int) -> Run | None:
        return self.study.runs.get(self._repeat(finalist, index).name)

    def contest(self, finalists: dict[str, Run] | None = None) -> Contest:
        study, plan, finalists, dataset = self.study, self.plan, finalists or self._finalists(), self.plan.dataset()
        rows = [dataset.dev_rows if fold is None else plan.folds[fold][1] for fold in (None, *plan.round_folds)]

        @cache
        def outcomes(name: str, index: int) -> ScoredRows | None:
            run = self._stored(finalists[name], index)
            found = self.delivery.files.predictions(run) if run and run.state is State.COMPLETE else None
            return found and replace(
                found, brier_scores=found.brier_scores - self._dev_bias(finalists[name])[rows[index]]
            )

        base = study.base if study.base and study.base.name in finalists else None
        return Contest(
            costs={name: run.latency_ms or plan.cost(run.config).work_per_row for name, run in finalists.items()},
            base=base.name if base else None,
            base_may_win=bool(base and study.is_eligible(base)),
            outcomes=outcomes,
            targets=[dataset.known.targets[part] for part in rows],
            has_folds=None not in plan.round_folds,
            scorer=metric_scorer(dataset.problem, study.metric),
            contenders=len(study.trials) + len(study.screens) - 1,
            needs_verdict=not dataset.test,
            may_smooth=not is_own(study.metric),
            groups=[dataset.known.groups[part] for part in rows],
        )

    def _ahead_of_time(self, finalists: list[Run]) -> Run | None:
        """A run that may be needed later, for a slot that would stand idle. The `finalists` come best first.

        Base's final run goes before any of these, since it is sure to be needed.
        """
        study, budget = self.study, self.budget
        if not finalists or (self.plan.dataset().test and self.delivery.missing_run(study.base, scores_suffice=True)):
            return None
        for finalist in finalists[: study.settings.top]:
            if budget.refits_early(finalist.config) and (run := self.delivery.missing_run(finalist)):
                return run if budget.admits(run) else None
        delivery = budget.for_delivery(*(finalist.config for finalist in finalists))
        for index in range(1, len(self.plan.round_folds) + 1):
            if runs := [run for each in finalists if (run := self._repeat(each, index)).name not in study.runs]:
                return max(runs, key=budget.needs) if budget.admits(*runs, then=delivery) else None
        return None

    def next_step(self, settled: bool) -> Run | Choice | None:
        study, budget = self.study, self.budget
        if self.plan.races or study.choice() or (first := leader(study)) is None:
            return None
        if not settled:
            # The best trials so far are likely to stay among the finalists, unless many more are to come.
            is_closed = study.header.closed is not None or len(study.trials) >= budget.most_trials
            finalists = self._finalists() if is_closed and study.settings.confirm else {}
            return self._ahead_of_time(sorted(finalists.values(), key=self._fair_merit, reverse=True))
        finalists = self._finalists()
        if not study.settings.confirm or len(finalists) < 2 or first.is_screen or first.state is not State.COMPLETE:
            return Choice(study.basis(), first.name)
        contest = self.contest(finalists)

        def has_ended(name: str, index: int) -> bool:
            """A run whose predictions are not stored is run again."""
            run = self._stored(finalists[name], index)
            return bool(run and (run.state is State.FAILED or not run.repeats or contest.outcomes(name, index)))

        standing = contest.standing(has_ended)
        index, running = standing.rounds_done + 1, {run.name for run in study.unfinished() if run.kind in self.kinds}
        wanted = [self._repeat(finalists[name], index) for name in standing.open if not has_ended(name, index)]
        waiting = sorted((run for run in wanted if run.name not in running), key=budget.needs, reverse=True)
        delivery = budget.for_delivery(finalists[standing.leader].config)
        # A round that has begun may pass the planned time a little, since half of one is of no use.
        if any(self._stored(finalists[name], index) for name in standing.open if finalists[name].config.takes_steps):
            has_time = waiting and budget.admits(waiting[0], then=delivery, with_grace=True)
        else:
            has_time = waiting and budget.admits(*waiting, then=delivery, beside=study.unfinished())
        if has_time:
            return waiting[0]
        if any(run.name in running for run in wanted):
            return self._ahead_of_time([finalists[name] for name in dict.fromkeys([standing.leader, *standing.open])])
        rounds = {
            name: [run.name for done in range(1, index) if (run := self._stored(finalist, done))]
            for name, finalist in finalists.items()
        }
        remark = "The time budget ended before the choice was certain." if waiting and budget.limit else ""
        return Choice(study.basis(), standing.leader, rounds, remark)
