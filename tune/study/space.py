"""A conditional search space: which keys vary, over what, and when."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from cls_core.config.schema import RunConfig

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

# The searched keys' values for one trial.
Point = dict[str, Any]

_MAX_LISTED_POINTS = 5000
_MAX_CHECKED_VALUES = 64
_INTERIOR_VALUES = 8


@dataclass(frozen=True)
class Dimension:
    """Either `choices`, or a range from `low` to `high`."""

    key: str
    choices: list[Any] | None = None
    low: int | float = 0
    high: int | float = 0
    log: bool = False
    step: int | float | None = None
    # Sampled only while each of these keys has one of the listed values.
    when: dict[str, list[Any]] | None = None

    @cached_property
    def distribution(self) -> "BaseDistribution":
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        if self.choices is not None:
            return CategoricalDistribution([self.to_optuna(choice) for choice in self.choices])
        if isinstance(self.low, int):
            return IntDistribution(self.low, int(self.high), self.log, int(self.step or 1))
        return FloatDistribution(self.low, self.high, self.log, self.step)

    @staticmethod
    def to_optuna(value: Any) -> Any:
        """Optuna's choices must be scalars."""
        return json.dumps(value) if isinstance(value, list) else value

    def from_optuna(self, value: Any) -> Any:
        if self.choices is not None:
            return next(choice for choice in self.choices if self.to_optuna(choice) == value)
        # Four digits are all that matter, and keep tables and configs readable.
        rounded = value if isinstance(value, int) else float(f"{value:.10g}" if self.step else f"{value:.4g}")
        return min(max(rounded, self.low), self.high)

    def contains(self, value: Any) -> bool:
        if self.choices is not None:
            return value in self.choices
        if not isinstance(value, int | float) or not self.low <= value <= self.high:
            return False
        steps = (value - self.low) / self.step if self.step else 0
        return math.isclose(steps, round(steps), abs_tol=1e-8)

    def listed(self, most: int) -> list[Any] | None:
        """All values, or None if there are more than `most`."""
        if self.choices is not None:
            return self.choices
        step = self.step or (1 if isinstance(self.low, int) else None)
        if step is None or (count := int((self.high - self.low) / step + 1e-9) + 1) > most:
            return None
        return [self.from_optuna(self.low + index * step) for index in range(count)]

    def checked_values(self, interior: bool = False) -> list[Any]:
        """A long range is stood for by its ends. A limit shows there, but divisibility only in its `interior`."""
        step = self.step or (1 if isinstance(self.low, int) else 0)
        inner = [self.low + index * step for index in range(1, _INTERIOR_VALUES) if interior and step]
        return self.listed(_MAX_CHECKED_VALUES) or [self.low, *inner, self.high]

    def as_entry(self) -> dict[str, Any]:
        """As a search file spells it."""
        names = ("low", "high", "log", "step", "when") if self.choices is None else ("choices", "when")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def applies(self, settings: Mapping[str, Any]) -> bool:
        return all(settings[key] in allowed for key, allowed in (self.when or {}).items())

    def describe(self) -> str:
        if self.choices is not None:
            text = ", ".join(choice if isinstance(choice, str) else json.dumps(choice) for choice in self.choices)
        else:
            text = (
                f"{self.low:g} to {self.high:g}" + ", log" * self.log + (f", step {self.step:g}" if self.step else "")
            )
        when = {key: allowed for key, allowed in (self.when or {}).items() if allowed != [None]}
        conditions = [f"{key} is {' or '.join(map(str, allowed))}" for key, allowed in when.items()]
        return text + (f" (when {' and '.join(conditions)})" if conditions else "")


@dataclass(frozen=True)
class Space:
    """Base, and the keys that vary around it."""

    base: RunConfig
    # A dimension comes after those that its condition names.
    dimensions: Sequence[Dimension]

    @property
    def keys(self) -> list[str]:
        return [dimension.key for dimension in self.dimensions]

    def choices(self, key: str) -> list[Any]:
        """Empty for a range, and for a key that is not searched."""
        return next((dimension.choices or [] for dimension in self.dimensions if dimension.key == key), [])

    @cached_property
    def _base_settings(self) -> dict[str, Any]:
        return self.base.flat()

    def draw(self, pick: Callable[[Dimension], Any]) -> Point:
        point: Point = {}
        for dimension in self.dimensions:
            if dimension.applies({**self._base_settings, **point}):
                point[dimension.key] = pick(dimension)
        return point

    def point_near(self, values: Mapping[str, Any]) -> Point:
        """The point with these values, and base's for the other keys."""
        return self.draw(lambda dimension: values.get(dimension.key, self._base_settings[dimension.key]))

    def _combinations(self, values_of: Callable[[Dimension], list[Any]], start: int, point: Point) -> Iterator[Point]:
        if start == len(self.dimensions):
            yield point
            return
        dimension = self.dimensions[start]
        values = values_of(dimension) if dimension.applies({**self._base_settings, **point}) else []
        for extended in [{**point, dimension.key: value} for value in values] or [point]:
            yield from self._combinations(values_of, start + 1, extended)

    def all_points(self) -> list[Point] | None:
        """None if the space is continuous or large."""
        listed = {dimension.key: dimension.listed(_MAX_LISTED_POINTS) for dimension in self.dimensions}
        if None in listed.values():
            return None
        points = list(islice(self._combinations(lambda d: listed[d.key] or [], 0, {}), _MAX_LISTED_POINTS + 1))
        return points if len(points) <= _MAX_LISTED_POINTS else None

    def combinations_of(self, keys: Sequence[str], interior: bool = False) -> list[Point]:
        """The reachable combinations of some keys, with ranges represented by their ends."""
        varied = set(keys)
        for dimension in reversed(self.dimensions):
            if dimension.key in varied:
                varied.update(dimension.when or {})
        combinations = self._combinations(lambda d: d.checked_values(interior) if d.key in varied else [], 0, {})
        return list(islice(combinations, _MAX_LISTED_POINTS))
