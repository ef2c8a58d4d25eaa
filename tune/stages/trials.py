"""Which values train the best model? Base, then the start points on the screen's shortlist, then Optuna's draws."""

from collections.abc import Iterator
from itertools import zip_longest

from cls_core.config.schema import RunConfig
from tune.planning.latency import latency_of
from tune.stages.agenda import Agenda, Stage
from tune.stages.sampling import Proposer
from tune.study.runs import Kind, Run, State
from tune.study.space import Point

_NAME = "model.name"
# Fine-tuning seldom closes a wider gap in the frozen smooth score than this.
_SHORTLIST_GAP, _SHORTLIST_LENGTH = 0.015, 2
# Where a number of trials is asked for, the shortlist still avoids one that takes more of the usual time than this.
_LONGEST_TRIAL_SHARE = 0.75
# After so many trials, each slot keeps back the time of so many runs for the choose stage.
_TRIALS_BEFORE_RESERVING, _RESERVED_RUNS = 3, 4


def _findings(screen: Run) -> Point:
    """Its encoder and its best variant, without what made it frozen."""
    return {key: value for key, value in screen.settings.items() if key == _NAME or key not in screen.point}


class Tune(Stage):
    """Starts trials until there are enough, the space is exhausted, or the time is needed for the later stages."""

    kinds = (Kind.TRIAL, Kind.FROZEN)

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.proposer = Proposer(self.study, self.plan.simplest)

    def _config(self, point: Point) -> RunConfig:
        return self.study.space.base.replace(point)

    def _has_time_for(self, point: Point) -> bool:
        """For the trial, and then for the choose stage and the delivery."""
        agenda, config = self.agenda, self._config(point)
        if self.plan.allowance is None:
            return True
        leader = self.study.leader()
        contenders = [config, *([leader.config] if leader else [])]
        reserve = max(map(agenda.delivery_estimate, contenders))
        if self.study.settings.confirm and len(self.study.trials) >= _TRIALS_BEFORE_RESERVING:
            reserve += min(_RESERVED_RUNS * max(map(agenda.estimate, contenders)), self.plan.allowance / 3)
        return agenda.allows(agenda.estimate(config) + reserve)

    def _is_wanted(self, point: Point) -> bool:
        limit = self.study.settings.latency_limit
        return limit is None or (latency_of(self._config(point), self.plan, self.study) or 0) <= limit

    def _is_affordable(self, point: Point, screened_at: float) -> bool:
        """By the time that was left after the screen, so that the shortlist does not shrink as trials use it up."""
        config, allowance = self._config(point), self.plan.allowance
        if allowance is None:
            return self.agenda.estimate(config) <= _LONGEST_TRIAL_SHARE * self.plan.usual_seconds
        return screened_at + self.agenda.estimate(config) + self.agenda.delivery_estimate(config) <= allowance

    def _on_shortlist(self, start: Point) -> list[Point]:
        """The start point on each of the best encoders that there is time for."""
        space, screens = self.study.space, self.study.ranked(Kind.SCREEN)
        choices = next((d.choices or [] for d in space.dimensions if d.key == _NAME), [space.base.flat().get(_NAME)])
        screens = [screen for screen in screens if screen.point[_NAME] in choices]
        if _NAME in start or not screens:
            return [space.point_near(start)]
        screened_at = max(screen.outcome.study_seconds for screen in screens if screen.outcome)
        points = [(screen.merit[0], space.point_near({**_findings(screen), **start})) for screen in screens]
        found = [(merit, point) for merit, point in points if self._is_affordable(point, screened_at)]
        if not found and self.plan.allowance is None:
            found = [min(points, key=lambda pair: self.agenda.estimate(self._config(pair[1])))]
        return [point for merit, point in found[:_SHORTLIST_LENGTH] if merit >= found[0][0] - _SHORTLIST_GAP]

    def _starts(self) -> Iterator[Point]:
        """The first on every encoder of its shortlist, then the others on their best, then the rest."""
        screened: list[Point] = [{}] if self.study.definition.encoders else []
        lists = [self._on_shortlist(start) for start in self.study.settings.start or screened]
        yield from lists[0] if lists else []
        yield from (point for points in zip_longest(*lists[1:]) for point in points if point is not None)

    def _next_point(self) -> Point | str:
        """Or the reason why there is none."""
        if self.agenda.is_over:
            return "The time budget allows no more trials."
        starts = list(self._starts())
        # Optuna keeps to the encoders that the start points had.
        screened = self.study.ranked(Kind.SCREEN) and self.plan.screen_picks_encoder
        names = list(dict.fromkeys(point[_NAME] for point in starts)) if screened else []
        lacks_time = False

        def is_wanted(point: Point) -> bool:
            nonlocal lacks_time
            if not self._is_wanted(point):
                return False
            lacks_time |= not (has_time := self._has_time_for(point))
            return has_time

        if screened and not names:
            lacks_time = True
        elif (point := self.proposer.propose(starts, is_wanted, {_NAME: names} if names else {})) is not None:
            return point
        if lacks_time:
            return "The time budget allows no more trials." if self.study.settings.time_budget else ""
        within = " within the latency limit" if self.study.settings.latency_limit else ""
        return f"The space is exhausted: it has no other distinct configuration{within}."

    def next_run(self, settled: bool) -> Run | None:
        study, number = self.study, len(self.study.trials)
        is_closed = study.header.closed is not None and study.header.closed[0] == self.agenda.request
        if number >= study.settings.most_trials or is_closed or (number and not settled):
            return None
        has_model = any(run.state is not State.FAILED for run in study.runs.values())
        if number == 0 and not (self.agenda.is_over and has_model):
            point: Point | str = study.space.point_near({})
        else:
            point = self._next_point()
        if isinstance(point, str):
            study.update(closed=(self.agenda.request, point))
            return None
        self.proposer.note(point)
        latency = latency_of(self._config(point), self.plan, study)
        return Run(Kind.TRIAL, f"trial {number}", study.space.base, point, number, latency_ms=latency)
