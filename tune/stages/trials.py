"""Which values train the best model? Base, then the start points on the screen's shortlist, then Optuna's draws."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

from tune.delivery import leader
from tune.stages.agenda import Agenda, NoMoreTrials, Stage
from tune.stages.sampling import Proposer
from tune.study.runs import Policy, Run, State
from tune.study.space import Point

NAME = "model.name"
_BASE = Policy(may_win=True, keeps_weights="always", keeps_state=True)
# Beyond this many, at most half of the trials run at once, so that TPE can learn from those for the others.
_FEW_TRIALS = 4


def findings(screen: Run) -> Point:
    """Its encoder and its best variant, without what made it frozen."""
    return {key: value for key, value in screen.settings.items() if key == NAME or key not in screen.point}


class Tune(Stage):
    """Starts trials until there are enough, the space is exhausted, or the time is needed for the later stages."""

    kinds = ("trial", "frozen", "pool")
    is_for_a_race = False
    policy = Policy(may_win=True, prunable=True, keeps_weights="if_best", keeps_state=True)

    def __init__(self, agenda: Agenda) -> None:
        super().__init__(agenda)
        self.proposer = Proposer(self.study, self.plan.simplest)
        self._found_starts: tuple[object, list[Point]] = None, []

    def _trial(self, point: Point, is_drawn: bool = False) -> Run:
        base, number = self.study.space.base, len(self.study.trials)
        latency = self.plan.latency(base.replace(point), self.study.candidates) if self.study.settings.latency else None
        policy = self.policy if number else _BASE
        return Run("trial", f"trial {number}", base, point, policy, number, is_drawn, latency_ms=latency)

    @property
    def _screened_at(self) -> float:
        return max((screen.outcome.study_seconds for screen in self.study.screens if screen.outcome), default=0)

    def _has_time_for(self, trial: Run) -> bool:
        """For the trial, and then for the choice and the delivery."""
        study, budget, confirm = self.study, self.budget, self.study.settings.confirm
        configs = [run.config for run in (trial, leader(study)) if run]
        # Until there are more trials than finalists, a trial is worth more than a round of the choice.
        # Those that filled slots during the screen do not count, since the best encoder may have had none of them.
        tuned = [run for run in study.trials if run.is_base or run.study_seconds >= self._screened_at]
        is_contested = confirm is not None and len(tuned) > study.settings.top
        needed = budget.for_delivery(*configs), budget.for_choice(*configs) if is_contested else 0
        return budget.admits(trial, then=max(needed) if all(map(budget.refits_early, configs)) else sum(needed))

    def _screens(self) -> list[Run]:
        """Those whose encoders the space has, best first."""
        space = self.study.space
        choices = space.choices(NAME) or [space.base.flat().get(NAME)]
        return [screen for screen in self.study.ranked(self.study.screens) if screen.encoder in choices]

    def _on_shortlist(self, start: Point) -> list[Point]:
        """The start point on each of the best encoders that there is time for."""
        budget, screens = self.budget, self._screens()
        if NAME in start or not screens:
            return self.plan.starts_on({}, [start])
        trials = [self._trial(point) for screen in screens for point in self.plan.starts_on(findings(screen), [start])]
        # By the time that was left after the screen, so that the shortlist does not shrink as trials use it up.
        found = [trial for trial in trials if budget.would_have_admitted(trial, self._screened_at)]
        found = found or sorted(trials, key=budget.needs)[:1]
        # One encoder for each trial that can become a finalist.
        return [trial.point for trial in found[: budget.finalists]]

    def _starts(self, starts: list[Point]) -> list[Point]:
        """The first on every encoder of its shortlist, then the others on their best, then the rest."""
        first, *others = list(filter(None, map(self._on_shortlist, starts))) or [[]]
        return [*first, *(point for points in zip_longest(*others) for point in points if point is not None)]

    def _recent_starts(self) -> list[Point]:
        """They change with the screen and the first timings, and are not worked out anew for each of many draws."""
        ended = [run for run in self.study.runs.values() if run.outcome and not run.is_drawn]
        if self._found_starts[0] != (facts := (len(ended), self.budget.slots)):
            self._found_starts = (
                facts,
                self._starts(self.study.settings.start or [{}] * bool(self.study.definition.encoders)),
            )
        return self._found_starts[1]

    def _leading(self, starts: list[Point]) -> list[Point]:
        """Those whose encoders Optuna keeps to."""
        return starts

    def _affordable(self, point: Point) -> Point | None:
        """The point as it can be tried, if it can."""
        return point

    def _point_of_base(self) -> Point:
        return self.study.space.point_near({})

    def _new_trials(self) -> Iterator[Run]:
        yield from map(self._trial, filter(self.proposer.is_new, self._recent_starts()))
        starts = self._leading(self._recent_starts())
        is_narrowed = self.plan.screen_picks_encoder and self._screens() and starts
        among = {NAME: list(dict.fromkeys(point[NAME] for point in starts))} if is_narrowed else {}
        for drawn in self.proposer.draws(among, self.budget.most_trials):
            if (point := self._affordable(drawn)) is not None and self.proposer.is_new(point):
                yield self._trial(point, is_drawn=True)

    def _next_trial(self) -> Run | NoMoreTrials:
        """Return the next trial, or why the stage is finished."""
        study, limit, lacks_time = self.study, self.study.settings.latency_limit, self.budget.is_over
        for trial in [] if lacks_time else self._new_trials():
            if limit is None or (trial.latency_ms or 0) <= limit:
                if self._has_time_for(trial):
                    return trial
                lacks_time = True
        if not lacks_time and not self.budget.sets_epochs:
            within = " within the latency limit" if limit else ""
            return NoMoreTrials(f"The space is exhausted: it has no other distinct configuration{within}.")
        if self.budget.limit:
            return NoMoreTrials("The time budget allows no more trials.")
        return NoMoreTrials(
            f"The planned {self.budget.planned / 60:.1f} min held {len(study.trials)} trial(s). "
            "For more, give --trials or search.time_budget; the study continues."
        )

    def _must_wait(self, settled: bool) -> bool:
        """Whether a further trial should wait for the results of some that are running, or for the screen's."""
        study, budget, settings = self.study, self.budget, self.study.settings
        running = len(study.trials) - len(study.finished())
        if settings.sampler == "tpe" and not settings.parallel and running >= max(_FEW_TRIALS, budget.most_trials / 2):
            return True
        # With more slots than encoders, some would stand idle for the whole screen.
        has_spare_slots = budget.slots > len(study.definition.encoders) + 1
        return not settled and not (has_spare_slots and self._screens() and len(study.trials) < budget.most_trials / 3)

    def next_step(self, settled: bool) -> Run | NoMoreTrials | None:
        study, number = self.study, len(self.study.trials)
        if (
            self.plan.races != self.is_for_a_race
            or number >= self.budget.most_trials
            or study.header.closed is not None
        ):
            return None
        has_model = any(run.state is not State.FAILED for run in study.runs.values())
        if number == 0 and not (self.budget.is_over and has_model):
            base = self._trial(self._point_of_base())
            # As the only run, and without a deadline at which it would have to leave a model, it can take more slots.
            is_alone = not (study.space.dimensions or study.screens or self.budget.limit)
            return replace(base, slots=self.budget.width(base.config)) if is_alone else base
        if number and self._must_wait(settled):
            return None
        return step if isinstance(step := self._next_trial(), Run) or settled or not number else None
