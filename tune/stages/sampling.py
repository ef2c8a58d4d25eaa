"""Draws the next trial's values from Optuna, never the same model twice."""

import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, create_trial

from cls_core.config.schema import RunConfig
from cls_core.runtime.files import digest
from cls_core.scoring.metrics import direction
from tune.study.record import Study
from tune.study.runs import Run
from tune.study.space import Dimension, Point

# TPE repeats itself in small spaces; after this many repeats the draw is random.
_GUIDED_DRAWS = 4
_RANDOM_DRAWS = 200


def startup_trials(study: Study) -> int:
    return study.settings.startup_trials or min(max(study.settings.trials // 3, 4), 10)


class Proposer:
    def __init__(
        self,
        study: Study,
        simplest: Callable[[RunConfig], dict[str, Any]],
        latency_of: Callable[[RunConfig], float | None],
    ) -> None:
        self.study, self._simplest, self._latency_of = study, simplest, latency_of
        self._seen = {self._identity(trial.point) for trial in study.trials.values()}
        self._untried = study.space.all_points()
        random.Random(study.settings.seed).shuffle(self._untried or [])

    def _identity(self, point: Point) -> str:
        return digest(self._simplest(self.study.space.base.replace(point)))

    def _is_wanted(self, point: Point) -> bool:
        if self._identity(point) in self._seen:
            return False
        limit = self.study.settings.latency_limit
        return limit is None or (self._latency_of(self.study.space.base.replace(point)) or 0) <= limit

    def start_next(self) -> Run | None:
        """Record a new trial in the study. None when the space has nothing new left."""
        space = self.study.space
        if not self.study.trials:
            number, point = self.study.next_number(), space.base_point()
        else:
            # Found first, so that an exhausted space leaves no open row behind.
            spare = next(filter(self._is_wanted, self._unguided_points()), None)
            if spare is None:
                return None
            number = self.study.next_number()
            point = next(filter(self._is_wanted, self._guided_points(number)), spare)
        self._seen.add(self._identity(point))
        return self.study.start(number, point, self._latency_of(space.base.replace(point)))

    def _seed(self, attempt: int) -> int:
        """Mixes in the trial's number, or a restarted study would replay its first points."""
        return int(digest([self.study.settings.seed, len(self.study.trials), attempt]), 16) % 2**32

    def _unguided_points(self) -> Iterator[Point]:
        if self._untried is not None:
            while self._untried:
                yield self._untried[-1]
                self._untried.pop()
            return
        sampler = RandomSampler(self._seed(-1))
        for _ in range(_RANDOM_DRAWS):
            yield self._draw(sampler, self.study.optuna, self.study.row(0))

    def _guided_points(self, number: int) -> Iterator[Point]:
        if self.study.settings.sampler == "random":
            return
        study, row = (
            self._two_objectives() if self.study.settings.seeks_front else (self.study.optuna, self.study.row(number))
        )
        for attempt in range(_GUIDED_DRAWS):
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                sampler = TPESampler(
                    seed=self._seed(attempt), n_startup_trials=startup_trials(self.study), multivariate=True
                )
            yield self._draw(sampler, study, row)

    def _draw(self, sampler: BaseSampler, study: optuna.Study, row: FrozenTrial) -> Point:
        """Asks the sampler directly: `trial.suggest` would store values that may prove to be repeats."""
        current = {dimension.key: dimension.distribution for dimension in self.study.space.dimensions}
        joint = {key: current[key] for key in sampler.infer_relative_search_space(study, row)}
        sampled = sampler.sample_relative(study, row, joint)

        def pick(dimension: Dimension) -> Any:
            if dimension.choices is not None and len(dimension.choices) == 1:
                return dimension.choices[0]
            if dimension.key not in sampled:
                sampled[dimension.key] = sampler.sample_independent(study, row, dimension.key, dimension.distribution)
            return dimension.from_optuna(sampled[dimension.key])

        return self.study.space.draw(pick)

    def _two_objectives(self) -> tuple[optuna.Study, FrozenTrial]:
        """Optuna cannot prune a study with two objectives, so only the sampler sees this view of it."""
        view = optuna.create_study(directions=["maximize", "minimize"])
        for trial in self.study.finished():
            if trial.score is not None:
                row = self.study.row(trial.number)
                values = [direction(trial.metric) * trial.score, trial.latency_ms or 0]
                view.add_trial(create_trial(values=values, params=row.params, distributions=row.distributions))
        view.ask()
        return view, view.get_trials(deepcopy=False)[-1]
