"""Which finalist is really best, and is it better than base? Folds or fresh seeds, while the answer is open."""

from dataclasses import replace
from functools import cache

import numpy as np

from cls_core.config.own_metric import is_own
from cls_core.scoring.problem import ScoredRows
from cls_core.scoring.uncertainty import metric_scorer
from cls_core.training.record import Merit
from tune.stages.agenda import Stage
from tune.stages.contest import Contest
from tune.study.recipes import without_dev
from tune.study.runs import Choice, Kind, Run, State

_FRESH_SEED_OFFSET = 1000
# How much of a frozen encoder's luck with a row is left after fine-tuning it.
_LUCK_KEPT = 0.6


class Choose(Stage):
    """Runs the rounds that the contest asks for, and records its winner."""

    kinds = (Kind.CONFIRM,)

    def _luck(self, run: Run) -> np.ndarray:
        """For each known row, how much better than usual it suits the run's encoder; zeros where that is unknown.

        One small dev set favours some encoder by chance. The screen has scored every row, and so shows by how much.
        """
        count, name = len(self.plan.dataset().known), run.config.flat().get("model.name")
        screens = (screen for screen in self.study.ranked(Kind.SCREEN) if screen.point["model.name"] == name)
        found = next(map(self.weights.outcomes, screens), None)
        if found is None or len(found.brier_scores) != count or not self.plan.refits or len(self.plan.datasets) > 1:
            return np.zeros(count)
        return _LUCK_KEPT * (found.brier_scores - found.brier_scores.mean())

    def _fair_merit(self, run: Run) -> Merit:
        luck = float(self._luck(run)[self.plan.dataset().dev_rows].mean()) if run.goal.smooth else 0
        return run.merit[0] - luck, run.merit[1]

    def _finalists(self) -> dict[str, Run]:
        """Base first. A run that was cut short is never among them."""
        study, confirm, base = self.study, self.study.settings.confirm, self.study.base
        trials = sorted(
            (run for run in study.ranked(Kind.TRIAL) if not run.is_base), key=self._fair_merit, reverse=True
        )
        if self.plan.screen_picks_encoder:
            # Two trials on one encoder differ little, so a round tells more about the best trial of another.
            firsts = {trial.point.get("model.name"): trial.name for trial in reversed(trials)}.values()
            trials.sort(key=lambda trial: trial.name not in firsts)
        others = trials[: confirm.top if confirm else 0] + study.ranked(Kind.FROZEN)[:1]
        others.sort(key=self._fair_merit, reverse=True)
        return {run.name: run for run in [*([base] if base and base.state is State.COMPLETE else []), *others]}

    @property
    def _folds(self) -> list[int]:
        """One for each round. Where we held dev out, that was the first fold."""
        return list(range(self.plan.dataset().dev_is_held_out, len(self.plan.folds)))

    def _repeat(self, finalist: Run, index: int) -> Run:
        """Its run in a round, from 0."""
        if not index or (not self._folds and not finalist.config.takes_steps):
            # Without steps, every seed gives the same model.
            return finalist
        if self._folds:
            fold = self._folds[index - 1]
            name, point = f"{finalist.name}, fold {fold + 1} of {len(self.plan.folds)}", without_dev(finalist)
            return Run(Kind.CONFIRM, name, finalist.base, point, repeats=finalist.name, fold=fold)
        seed = (finalist.base.train.seed + _FRESH_SEED_OFFSET + index - 1) % 2**32
        point = {**finalist.settings, "train.seed": seed}
        return Run(Kind.CONFIRM, f"{finalist.name}, seed {seed}", finalist.base, point, repeats=finalist.name)

    def _stored(self, finalist: Run, index: int) -> Run | None:
        return self.study.runs.get(self._repeat(finalist, index).name)

    def contest(self) -> Contest:
        study, plan, finalists = self.study, self.plan, self._finalists()
        dataset, confirm = plan.dataset(), study.settings.confirm
        later = [plan.folds[fold][1] for fold in self._folds] or [dataset.dev_rows] * (
            confirm.seed_count if confirm else 0
        )
        rows = [dataset.dev_rows, *later]

        @cache
        def outcomes(name: str, index: int) -> ScoredRows | None:
            run = self._stored(finalists[name], index)
            found = self.weights.outcomes(run) if run and run.state is State.COMPLETE else None
            return found and replace(found, brier_scores=found.brier_scores - self._luck(finalists[name])[rows[index]])

        base = study.base if study.base and study.base.name in finalists else None
        return Contest(
            costs={name: run.latency_ms or plan.cost(run.config).work_per_row for name, run in finalists.items()},
            base=base.name if base else None,
            base_may_win=bool(base and study.may_win(base)),
            outcomes=outcomes,
            targets=[dataset.known.targets[part] for part in rows],
            has_folds=bool(self._folds),
            scorer=metric_scorer(dataset.problem, study.metric),
            contenders=len(study.of_kind(Kind.TRIAL, Kind.SCREEN)) - 1,
            needs_verdict=not dataset.test,
            may_smooth=not is_own(study.metric),
        )

    def _has_time(self, runs: list[Run], leader: Run) -> bool:
        seconds = [self.study.runs[str(run.repeats)].seconds for run in runs]
        delivery = self.agenda.delivery_estimate(leader.config)
        return self.agenda.allows(max(*seconds, sum(seconds) / self.agenda.slots) + delivery)

    def next_run(self, settled: bool) -> Run | None:
        study, leader = self.study, self.study.leader()
        if not settled or study.choice() or leader is None:
            return None
        finalists = self._finalists()
        is_contested = len(finalists) > 1 and leader.kind is not Kind.SCREEN and leader.state is State.COMPLETE
        if not study.settings.confirm or not is_contested:
            study.choose(Choice(study.basis(), leader.name))
            return None
        contest = self.contest()

        def has_ended(name: str, index: int) -> bool:
            """A run of format 1 has no smooth brier_scores, and so is run again."""
            run = self._stored(finalists[name], index)
            return bool(
                run and (run.state is State.FAILED or run.kind is not Kind.CONFIRM or contest.outcomes(name, index))
            )

        standing = contest.standing(has_ended)
        index, running = standing.rounds_done + 1, {run.name for run in study.unfinished() if run.kind is Kind.CONFIRM}
        wanted = [self._repeat(finalists[name], index) for name in standing.open if not has_ended(name, index)]
        waiting = sorted(
            (run for run in wanted if run.name not in running), key=lambda run: -finalists[str(run.repeats)].seconds
        )
        # A round that has begun is finished, since half of one is of no use.
        has_begun = any(
            self._stored(finalists[name], index) for name in standing.open if finalists[name].config.takes_steps
        )
        if waiting and not self.agenda.is_over and (has_begun or self._has_time(waiting, finalists[standing.leader])):
            return waiting[0]
        if not running:
            rounds = {
                name: [run.name for done in range(1, index) if (run := self._stored(finalist, done))]
                for name, finalist in finalists.items()
            }
            remark = (
                "The time budget ended before the choice was certain." if waiting and study.settings.time_budget else ""
            )
            study.choose(Choice(study.basis(), standing.leader, rounds, remark))
        return None
