"""Checks the `space` section of a search file and builds the `Space`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from pydantic import StrictBool, StrictFloat, StrictInt, ValidationError

from cls_core.config.fields import Section
from cls_core.config.files import anchor_path, parse_config, unknown_key
from cls_core.config.schema import RunConfig
from cls_core.runtime.errors import InputError, Problems, listing, suggestion
from tune.study.space import Dimension, Space

# As the value of `model.name` in a space, this stands for the encoders that the screen stage finds best.
SCREENED = "screen"
Number = StrictInt | StrictFloat


class _Entry(Section):
    """One key's entry in the space, as it is written."""

    choices: Any = None
    low: Number | None = None
    high: Number | None = None
    log: StrictBool = False
    step: Number | None = None
    when: dict[str, Any] | None = None


def dotted_entries(section: Mapping[Any, Any], base_keys: Collection[str]) -> dict[str, Any]:
    """Keys may be dotted, or nested under their section as in `base`."""
    sections = {key.partition(".")[0] for key in base_keys if "." in key}
    entries = {}
    for key, value in section.items():
        nested = key in sections and isinstance(value, Mapping)
        entries.update({f"{key}.{name}": inner for name, inner in value.items()} if nested else {str(key): value})
    return entries


class _Parser:
    """Checks each entry against the run config's own schema."""

    def __init__(self, entries: Mapping[Any, Any], base: RunConfig, source: str, folder: Path) -> None:
        self.base, self.source, self.folder = base, source, folder
        self.settings = base.flat()
        self.entries = dotted_entries(entries, self.settings)

    def refuse(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.source}: space: {key} {problem}")

    def checked(self, key: str, value: Any) -> Any:
        """The value as the run config holds it."""
        if key not in self.settings:
            raise InputError(unknown_key(key, f"{self.source}: space", self.settings))
        if isinstance(value, Mapping):
            raise self.refuse(key, f"has the mapping {dict(value)} where a value belongs.")
        settings = {**self.settings, key: anchor_path(key, value, self.folder)}
        return parse_config(settings, f"{self.source}: space").flat()[key]

    def checked_all(self, key: str, values: Any) -> list[Any]:
        problems, distinct = Problems(), []
        for value in values if isinstance(values, list) else [values]:
            with problems.collect():
                if (checked := self.checked(key, value)) not in distinct:
                    distinct.append(checked)
        problems.raise_if_any()
        if not distinct:
            raise self.refuse(key, "has an empty list. Give at least one value.")
        return distinct

    def dimension(self, key: str, entry: Any) -> Dimension:
        if key not in self.settings:
            raise InputError(unknown_key(key, f"{self.source}: space", self.settings))
        if reason := self.base.why_not_searchable(key):
            raise self.refuse(key, f"cannot be searched, since {reason}. Set it in base.")
        if key == "model.name" and entry == SCREENED:
            # The plan puts the encoders in.
            return Dimension(key, [self.settings[key]])
        if isinstance(entry, list):
            entry = {"choices": entry}
        if not isinstance(entry, Mapping):
            raise self.refuse(
                key, f"needs a list of choices or {{low: ..., high: ...}}. Put the fixed {entry!r} in base."
            )
        written = self.validated(key, entry)
        when = self.condition(key, written.when or {})
        if "choices" not in entry:
            return replace(self.range(key, written), when=when)
        if entry.keys() - {"choices", "when"}:
            raise self.refuse(key, "has both choices and a range. Keep one.")
        return Dimension(key, self.checked_all(key, written.choices), when=when)

    def validated(self, key: str, entry: Mapping[str, Any]) -> _Entry:
        try:
            return _Entry.model_validate(entry)
        except ValidationError as error:
            detail, valid = error.errors()[0], list(_Entry.model_fields)
            name = str(detail["loc"][0])
            if name not in valid:
                raise self.refuse(
                    key, f"has the field {name!r}.{suggestion(name, valid, 0.5)} It takes {listing(valid)}."
                ) from None
            wanted = {"log": "true or false", "when": "it like {adversarial.method: [fgm, pgd]}"}.get(name, "a number")
            raise self.refuse(key, f"has {name}: {entry[name]!r}. Write {wanted}.") from None

    def range(self, key: str, entry: _Entry) -> Dimension:
        low, high, step, log = entry.low, entry.high, entry.step, entry.log
        if low is None or high is None:
            raise self.refuse(key, "needs numbers for low and high, or a list of choices.")
        ends = self.checked_all(key, [low, high])
        if not low < high:
            raise self.refuse(
                key, f"has low {low:g} and high {high:g}. Make low the smaller, or fix the value in base."
            )
        if log and (low <= 0 or step):
            raise self.refuse(key, "has log: true, which needs a low above 0 and no step.")
        kind = float if any(isinstance(end, float) for end in ends) else int
        if step is not None and (not 0 < step <= high - low or kind(step) != step):
            raise self.refuse(key, f"has a step of {step:g}, which does not fit its range and type.")
        dimension = Dimension(key, None, kind(low), kind(high), log, step and kind(step))
        if not dimension.contains(high):
            raise self.refuse(key, f"does not reach {high:g} in steps of {step:g} from {low:g}. Change high or step.")
        if isinstance(ends[0], list):
            # A number that stands for a list, such as a depth.
            return Dimension(key, self.checked_all(key, dimension.listed(256)))
        return dimension

    def condition(self, key: str, when: Mapping[str, Any]) -> dict[str, list[Any]]:
        """The file's condition, narrowed by the ones under which the key has any effect."""
        entries = dotted_entries(when, self.settings)
        condition = {other: self.checked_all(other, allowed) for other, allowed in entries.items()}
        for rule in self.base.conditions(key):
            entry = self.entries.get(rule.key)
            choices = entry.get("choices") if isinstance(entry, Mapping) else entry
            possible = [*(choices if isinstance(choices, list) else []), self.settings[rule.key]]
            # A rule that names the values to avoid is left out where none of them can occur.
            if rule.holds or not all(map(rule.allows, possible)):
                values = condition.get(rule.key, rule.values if rule.holds else dict.fromkeys(possible))
                condition[rule.key] = list(filter(rule.allows, values))
        return condition

    def ordered(self, dimensions: Mapping[str, Dimension]) -> list[Dimension]:
        needs = {key: [other for other in d.when or {} if other in dimensions] for key, d in dimensions.items()}
        for key, others in needs.items():
            if ranges := [other for other in others if dimensions[other].listed(64) is None]:
                raise self.refuse(key, f"depends on {ranges[0]}, which is a range. Conditions need a list of choices.")
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as error:
            raise self.refuse(" -> ".join(error.args[1]), "is a circle of conditions. Remove one `when`.") from None
        order: dict[str, None] = {}

        def visit(key: str) -> None:
            for other in needs[key]:
                visit(other)
            order.setdefault(key)

        for key in dimensions:
            visit(key)
        return [dimensions[key] for key in order]


def _unreachable(space: Space) -> list[Dimension]:
    return [d for d in space.dimensions if not any(d.key in point for point in space.combinations_of([d.key]))]


def parse_space(entries: Any, base: RunConfig, pinned: Collection[str], source: str, folder: Path) -> Space:
    """`pinned` keys were set on the command line: they, and the keys that then never apply, are not searched."""
    if not isinstance(entries, Mapping):
        raise InputError(f"{source}: space should hold lines like `train.lr: {{low: 1e-5, high: 1e-4, log: true}}`.")
    parser, problems, dimensions = _Parser(entries, base, source, folder), Problems(), {}
    refused = set()
    for key, entry in parser.entries.items():
        refused.add(key)
        with problems.collect():
            dimensions[key] = parser.dimension(key, entry)
            refused.remove(key)
    with problems.collect():
        space = Space(base, parser.ordered({key: d for key, d in dimensions.items() if key not in pinned}))
        dropped = set(pinned) | refused
        for dimension in _unreachable(space):
            condition = dimension.when or {}
            if not dropped & condition.keys():
                needs = " and ".join(
                    f"{key} to be {' or '.join(map(str, v)) or 'two things'}" for key, v in condition.items()
                )
                problems.add(
                    f"{source}: space: {dimension.key} can never have an effect: it needs {needs}, which neither "
                    "the space nor base allows. Allow that, or remove the key."
                )
            dropped.add(dimension.key)
    problems.raise_if_any()
    return Space(base, [dimension for dimension in space.dimensions if dimension.key not in dropped])
