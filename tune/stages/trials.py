"""Which values train the best model? Base, then the start points on the screen's shortlist, then Optuna's draws."""

from collections.abc import Iterator
from itertools import zip_longest

from tune.delivery import leader
from tune.stages.agenda import Agenda, NoMoreTrials, Stage
from tune.stages.sampling import Proposer
from tune.study.runs import Policy, Run, State
from tune.study.settings import Confirm
from tune.study.space import Point

_NAME = "model.name"
_BASE = Policy(may_win=True, keeps_weights="always", keeps_state=True)
_TRIAL = Policy(may_win=True, prunable=True, keeps_weights="if_best", keeps_state=True)


def _findings(screen: Run) -> Point:
    """Its encoder and its best variant, without what made it frozen."""
    return {key: value for key, value in screen.settings.items() if key == _NAME or key not in screen.point}


class Tune(Stage):
    """Starts trials until there are enough, the space is exhausted, or the time is needed for the later stages."""

    kinds = ("trial", "frozen")

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.proposer = Proposer(self.study, self.plan.simplest)

    def _trial(self, point: Point) -> Run:
        base, number = self.study.space.base, len(self.study.trials)
        latency = self.plan.latency(base.replace(point), self.study.candidates)
        return Run("trial", f"trial {number}", base, point, _TRIAL if number else _BASE, number, latency_ms=latency)

    def _has_time_for(self, trial: Run) -> bool:
        """For the trial, and then for the choice and the delivery."""
        study, budget, confirm = self.study, self.budget, self.study.settings.confirm
        configs = [run.config for run in (trial, leader(study)) if run]
        # Until there are more trials than finalists, a trial is worth more than a round of the choice.
        is_contested = confirm is not None and len(study.trials) > confirm.top
        return budget.admits(
            trial, then=budget.for_delivery(*configs) + (budget.for_choice(*configs) if is_contested else 0)
        )

    def _on_shortlist(self, start: Point) -> list[Point]:
        """The start point on each of the best encoders that there is time for."""
        space, budget = self.study.space, self.budget
        choices = space.choices(_NAME) or [space.base.flat().get(_NAME)]
        screens = [screen for screen in self.study.ranked(self.study.screens) if screen.encoder in choices]
        if _NAME in start or not screens:
            return [space.point_near(start)]
        trials = [self._trial(space.point_near({**_findings(screen), **start})) for screen in screens]
        # By the time that was left after the screen, so that the shortlist does not shrink as trials use it up.
        screened_at = max(screen.outcome.study_seconds for screen in screens if screen.outcome)
        found = [t for t in trials if budget.would_have_admitted(t, screened_at)] or [min(trials, key=budget.needs)]
        # One encoder for each trial that can become a finalist.
        return [trial.point for trial in found[: (self.study.settings.confirm or Confirm()).top]]

    def _starts(self) -> Iterator[Point]:
        """The first on every encoder of its shortlist, then the others on their best, then the rest."""
        screened: list[Point] = [{}] if self.study.definition.encoders else []
        lists = [self._on_shortlist(start) for start in self.study.settings.start or screened]
        yield from lists[0] if lists else []
        yield from (point for points in zip_longest(*lists[1:]) for point in points if point is not None)

    def _next_trial(self) -> Run | NoMoreTrials:
        """Return the next trial, or why the stage is finished."""
        study, limit, lacks_time = self.study, self.study.settings.latency_limit, self.budget.is_over
        starts = [] if lacks_time else list(self._starts())
        # Optuna keeps to the encoders that the start points had.
        is_narrowed = self.plan.screen_picks_encoder and study.ranked(study.screens)
        among = {_NAME: list(dict.fromkeys(point[_NAME] for point in starts))} if is_narrowed else {}
        for trial in map(self._trial, [] if lacks_time else self.proposer.new_points(starts, among)):
            if limit is None or (trial.latency_ms or 0) <= limit:
                if self._has_time_for(trial):
                    return trial
                lacks_time = True
        if not lacks_time:
            within = " within the latency limit" if limit else ""
            return NoMoreTrials(f"The space is exhausted: it has no other distinct configuration{within}.")
        if self.budget.limit:
            return NoMoreTrials("The time budget allows no more trials.")
        return NoMoreTrials(
            f"The planned {self.budget.planned / 60:.1f} min held {len(study.trials)} trial(s). "
            "For more, give --trials or search.time_budget; the study continues."
        )

    def next_step(self, settled: bool) -> Run | NoMoreTrials | None:
        study, number = self.study, len(self.study.trials)
        if number >= study.settings.most_trials or study.header.closed is not None or (number and not settled):
            return None
        has_model = any(run.state is not State.FAILED for run in study.runs.values())
        if number == 0 and not (self.budget.is_over and has_model):
            return self._trial(study.space.point_near({}))
        return self._next_trial()
