"""Draws the next trial's values from Optuna, never the same model twice."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from cls_core.config.schema import RunConfig
from cls_core.runtime.files import digest
from cls_core.runtime.patching import attribute
from tune.stages.pruning import curve_of
from tune.study.record import Study
from tune.study.runs import Run, State
from tune.study.space import Dimension, Point

# TPE repeats itself in small spaces; after this many repeats the draw is random.
_GUIDED_DRAWS = 4
_RANDOM_DRAWS = 200
# What is drawn must be among these values, by key.
Narrowing = Mapping[str, list[Any]]


def startup_trials(study: Study) -> int:
    return study.settings.startup_trials or min(max(study.settings.most_trials // 3, 4), 10)


def new_optuna_study(*directions: Any) -> optuna.Study:
    """In memory, and without Optuna's announcement of it."""
    with attribute(optuna.logging.get_logger("optuna.storages._in_memory"), "disabled", True):
        return optuna.create_study(directions=directions)


def optuna_params(dimensions: Iterable[Dimension], point: Point) -> list[tuple[Dimension, Any]]:
    """Base and start points may lie outside the space. Optuna is told only the values that lie inside."""
    return [(d, d.to_optuna(point[d.key])) for d in dimensions if d.key in point and d.contains(point[d.key])]


class _Mirror:
    """The trials as an Optuna study. It is made from the record, so a restart or a wider range needs no repair."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.optuna = new_optuna_study("maximize", *(["minimize"] if study.settings.seeks_front else []))
        self._told: set[int] = set()
        self._rows: list[optuna.Trial] = []
        self._filled = 0

    def _tell(self, row: optuna.Trial, trial: Run) -> None:
        assert trial.outcome is not None
        if trial.outcome.values_at_fault:
            # TPE ignores failed rows, but avoids those that break a constraint.
            row.set_constraint("trainable", 1.0)
            self.optuna.tell(row, state=TrialState.PRUNED)
        elif trial.best is None or trial.state is State.CUT:
            self.optuna.tell(row, state=TrialState.FAIL)
        elif self.study.settings.seeks_front:
            self.optuna.tell(row, [trial.merit[0], trial.latency_ms or 0])
        elif trial.state is State.PRUNED:
            # TPE ranks a pruned trial by how far it got, and then by its score there.
            row.report(trial.merit[0], max(curve_of(trial)))
            self.optuna.tell(row, state=TrialState.PRUNED)
        else:
            self.optuna.tell(row, trial.merit[0])

    def open_row(self) -> optuna.trial.FrozenTrial:
        """Bring the mirror up to date, and return the row of the trial that is to be drawn."""
        trials, storage = self.study.trials, self.optuna._storage
        self._rows += [self.optuna.ask() for _ in range(len(trials) + 1 - len(self._rows))]
        for row, trial in zip(self._rows[self._filled :], trials[self._filled :], strict=False):
            for dimension, value in optuna_params(self.study.space.dimensions, trial.point):
                internal = dimension.distribution.to_internal_repr(value)
                storage.set_trial_param(row._trial_id, dimension.key, internal, dimension.distribution)
        self._filled = len(trials)
        for number, trial in enumerate(trials):
            if trial.outcome and number not in self._told:
                self._tell(self._rows[number], trial)
                self._told.add(number)
        return storage.get_trial(self._rows[-1]._trial_id)


class Proposer:
    """Finds a point that trains a model which no trial has trained yet."""

    def __init__(self, study: Study, simplest: Callable[[RunConfig], dict[str, Any]]) -> None:
        self.study, self._simplest, self._mirror = study, simplest, _Mirror(study)
        self._seen: set[str] | None = None
        self._untried = study.space.all_points()
        random.Random(study.settings.seed).shuffle(self._untried or [])

    def _identity(self, point: Point) -> str:
        return digest(self._simplest(self.study.space.base.replace(point)))

    def _is_new(self, point: Point) -> bool:
        if self._seen is None:
            self._seen = {self._identity(trial.point) for trial in self.study.trials}
        return self._identity(point) not in self._seen

    def note(self, point: Point) -> None:
        """A trial is about to start at this point."""
        if self._seen is not None:
            self._seen.add(self._identity(point))

    def propose(self, first: Iterable[Point], is_wanted: Callable[[Point], bool], among: Narrowing) -> Point | None:
        """None when the space has nothing new left that is wanted."""
        points = chain(first, self._guided_points(among), self._unguided_points(among))
        return next((point for point in points if self._is_new(point) and is_wanted(point)), None)

    def _seed(self, attempt: int) -> int:
        """Mixes in the trial's number, or a restarted study would replay its first points."""
        return int(digest([self.study.settings.seed, len(self.study.trials), attempt]), 16) % 2**32

    def _unguided_points(self, among: Narrowing) -> Iterator[Point]:
        if self._untried is None:
            sampler = RandomSampler(self._seed(-1))
            yield from (self._draw(sampler, among) for _ in range(_RANDOM_DRAWS))
        while self._untried:
            point = self._untried.pop()
            if all(point.get(key) in allowed for key, allowed in among.items()):
                yield point

    def _guided_points(self, among: Narrowing) -> Iterator[Point]:
        for attempt in range(_GUIDED_DRAWS if self.study.settings.sampler == "tpe" else 0):
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                startup = startup_trials(self.study)
                sampler = TPESampler(seed=self._seed(attempt), n_startup_trials=startup, multivariate=True)
            yield self._draw(sampler, among, attempt)

    def _draw(self, sampler: BaseSampler, among: Narrowing, attempt: int = 0) -> Point:
        """Asks the sampler directly: `trial.suggest` would store values that may prove to be repeats."""
        view, row = self._mirror.optuna, self._mirror.open_row()
        sampled = sampler.sample_relative(view, row, sampler.infer_relative_search_space(view, row))

        def pick(dimension: Dimension) -> Any:
            if dimension.choices is not None and len(dimension.choices) == 1:
                return dimension.choices[0]
            if dimension.key not in sampled:
                sampled[dimension.key] = sampler.sample_independent(view, row, dimension.key, dimension.distribution)
            value, allowed = dimension.from_optuna(sampled[dimension.key]), among.get(dimension.key)
            return value if allowed is None or value in allowed else allowed[attempt % len(allowed)]

        return self.study.space.draw(pick)
