"""Reads a search file, with the command line laid over it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from cls_core.config.files import anchor_paths, apply_overrides, describe_errors, flatten, parse_config, read_yaml
from cls_core.config.schema import CONFIG_CLASSES, RunConfig, nest
from cls_core.runtime.errors import InputError, Problems, listing, suggestion
from tune.planning.space_parsing import parse_space
from tune.study.settings import Confirm, Latency, Resources, SearchSettings
from tune.study.space import Space

# Beside the package, both in a clone and in an installed wheel.
SHIPPED_SPACES = Path(__file__).resolve().parents[2] / "search_spaces"
_SECTIONS = ("base", "space", "search")
_GROUPS: dict[str, type[BaseModel]] = {"resources": Resources, "confirm": Confirm, "latency": Latency}
SEARCH_KEYS = [
    *(f"search.{name}" for name in SearchSettings.model_fields),
    *(f"search.{group}.{name}" for group, model in _GROUPS.items() for name in model.model_fields),
]


@dataclass(frozen=True)
class SearchFile:
    path: Path
    space: Space
    settings: SearchSettings


def find_search_file(name: str | Path) -> Path:
    for path in (Path(name), SHIPPED_SPACES / name, SHIPPED_SPACES / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = sorted(path.name for path in SHIPPED_SPACES.glob("*.yaml"))
    raise InputError(
        f"--space {name}: no such file.{suggestion(str(name), shipped)} Shipped spaces: {listing(shipped)}."
    )


def _section(content: Mapping[str, Any], name: str, path: Path) -> dict[str, Any]:
    section = content.get(name) or {}
    if not isinstance(section, Mapping):
        raise InputError(f"{path}: {name} should hold indented `key: value` lines.")
    return flatten(section)


def _parse_settings(given: Mapping[str, Any], source: str) -> SearchSettings:
    try:
        return SearchSettings.model_validate(nest(given))
    except ValidationError as error:
        raise InputError(*describe_errors(error, source, SEARCH_KEYS, "search.")) from None


def _valid_part(settings: Mapping[str, Any]) -> RunConfig:
    """The settings that pass on their own, so that the other checks can still run."""
    task = settings.get("task")
    config = parse_config({"task": task if task in list(CONFIG_CLASSES) else "text"})
    for key, value in settings.items():
        with Problems().collect():
            config = parse_config({**config.flat(), key: value})
    return config


def read_search_file(
    name: str | Path, overrides: Mapping[str, Any], data: str | Path | None, problems: Problems
) -> SearchFile:
    """Problems go to `problems`, and defaults stand in for the parts that have them."""
    path = find_search_file(name)
    content = read_yaml(path)
    source = f"{name} and --set" if overrides else str(name)
    for key in content:
        if key not in _SECTIONS:
            hint = suggestion(str(key), _SECTIONS) or " Run settings go under base."
            problems.add(f"{name}: {key} is not a section of a search file ({listing(_SECTIONS)}).{hint}")

    changes = flatten(overrides)
    search_changes = {
        key.removeprefix("search."): changes.pop(key) for key in list(changes) if key.startswith("search.")
    }
    settings = SearchSettings()
    with problems.collect():
        # A change to a group, such as `confirm=false`, replaces the file's keys within it.
        kept = {k: v for k, v in _section(content, "search", path).items() if k.partition(".")[0] not in search_changes}
        settings = _parse_settings({**kept, **search_changes}, source)

    base_settings = apply_overrides(anchor_paths(_section(content, "base", path), path.parent), changes, data)
    try:
        base = parse_config(base_settings, f"{source}: base")
    except InputError as error:
        problems.found += error.args
        base = _valid_part(base_settings)
    space = Space(base, [])
    with problems.collect():
        space = parse_space(content.get("space") or {}, base, changes.keys(), str(name), path.parent)
    return SearchFile(path, space, settings)
