"""Checks the `space` section of a search file and builds the `Space`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from cls_core.config.files import anchor_path, parse_config, unknown_key
from cls_core.config.schema import RunConfig
from cls_core.runtime.errors import InputError, Problems, listing, suggestion
from tune.study.space import Dimension, Space

_FIELDS = ("choices", "low", "high", "log", "step", "when")
_SAME_SCORE = "trials must be scored on the same dev rows by the same metric"
NOT_SEARCHABLE = {
    **dict.fromkeys(("task", "train.metric", "data.path", "data.dev", "data.label", "data.problem"), _SAME_SCORE),
    **dict.fromkeys(("data.dev_fraction", "data.fold_dev", "data.encoding", "data.header"), _SAME_SCORE),
    "data.label_separator": _SAME_SCORE,
    "data.test": "test data must not influence the search",
    "train.device": "search.resources decides it",
    "train.threads": "search.resources decides it",
}


def dotted_entries(section: Mapping[Any, Any], base_keys: Collection[str]) -> dict[str, Any]:
    """Keys may be dotted, or nested under their section as in `base`."""
    sections = {key.partition(".")[0] for key in base_keys if "." in key}
    entries = {}
    for key, value in section.items():
        nested = key in sections and isinstance(value, Mapping)
        entries.update({f"{key}.{name}": inner for name, inner in value.items()} if nested else {str(key): value})
    return entries


class _Parser:
    def __init__(self, base: RunConfig, source: str, folder: Path) -> None:
        self.base, self.source, self.folder = base, source, folder
        self.settings = base.flat()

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
        if key in NOT_SEARCHABLE:
            raise self.refuse(key, f"cannot be searched, since {NOT_SEARCHABLE[key]}. Set it in base.")
        if isinstance(entry, list):
            entry = {"choices": entry}
        if not isinstance(entry, Mapping):
            raise self.refuse(
                key, f"needs a list of choices or {{low: ..., high: ...}}. Put the fixed {entry!r} in base."
            )
        if unknown := [str(name) for name in entry if name not in _FIELDS]:
            raise self.refuse(
                key, f"has the field {unknown[0]!r}.{suggestion(unknown[0], _FIELDS)} It takes {listing(_FIELDS)}."
            )
        when = self.condition(key, entry.get("when") or {})
        if "choices" not in entry:
            return replace(self.range(key, entry), when=when)
        if entry.keys() - {"choices", "when"}:
            raise self.refuse(key, "has both choices and a range. Keep one.")
        return Dimension(key, self.checked_all(key, entry["choices"]), when=when)

    def range(self, key: str, entry: Mapping[str, Any]) -> Dimension:
        given = [entry.get("low"), entry.get("high"), entry.get("step", 1)]
        if not all(isinstance(number, int | float) and not isinstance(number, bool) for number in given):
            raise self.refuse(key, "needs numbers for low and high (and step, if given).")
        low, high, step, log = entry["low"], entry["high"], entry.get("step"), entry.get("log", False)
        ends = self.checked_all(key, [low, high])
        if not isinstance(log, bool):
            raise self.refuse(key, f"has log: {log!r}. Write true or false.")
        if not low < high:
            raise self.refuse(
                key, f"has low {low:g} and high {high:g}. Make low the smaller, or fix the value in base."
            )
        if log and (low <= 0 or step):
            raise self.refuse(key, "has log: true, which needs a low above 0 and no step.")
        kind = float if isinstance(ends[0], float) else int
        if step is not None and (not 0 < step <= high - low or kind(step) != step):
            raise self.refuse(key, f"has a step of {step:g}, which does not fit its range and type.")
        dimension = Dimension(key, None, kind(low), kind(high), log, step and kind(step))
        if not dimension.contains(high):
            raise self.refuse(key, f"does not reach {high:g} in steps of {step:g} from {low:g}. Change high or step.")
        if isinstance(ends[0], list):
            # A number that stands for a list, such as a depth.
            return Dimension(key, self.checked_all(key, dimension.checked_values()))
        return dimension

    def condition(self, key: str, when: Any) -> dict[str, list[Any]]:
        """The file's condition, narrowed by the one under which the key has any effect."""
        if not isinstance(when, Mapping):
            raise self.refuse(key, "needs a `when` like {adversarial.method: [fgm, pgd]}.")
        entries = dotted_entries(when, self.settings)
        condition = {other: self.checked_all(other, allowed) for other, allowed in entries.items()}
        for other, allowed in self.base.conditions.get(key, {}).items():
            condition[other] = [value for value in condition.get(other, allowed) if value in allowed]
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
    parser, problems, dimensions = _Parser(base, source, folder), Problems(), {}
    refused = set()
    for key, entry in dotted_entries(entries, parser.settings).items():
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
