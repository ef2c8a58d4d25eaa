"""Reads a search file, with the command line laid over it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cls_core.config.fields import dotted_fields, nest
from cls_core.config.files import (
    anchor_paths,
    apply_overrides,
    describe_errors,
    flatten,
    is_run_config,
    parse_config,
    run_settings,
    with_defaults,
)
from cls_core.config.schema import CONFIG_CLASSES, DATA_PATH_KEYS, RunConfig
from cls_core.config.yaml_text import read_yaml
from cls_core.runtime.errors import InputError, Problems, listing, suggestion
from cls_core.runtime.files import digest
from tune import delivery
from tune.planning.request import SHIPPED_SPACES, Request
from tune.planning.space_parsing import SCREENED, dotted_entries, parse_space
from tune.study.definition import Definition
from tune.study.recipes import ALL_ROWS
from tune.study.record import Study
from tune.study.runs import State
from tune.study.settings import CONDITIONS, SearchSettings
from tune.study.space import Space

_SECTIONS = ("base", "space", "search")
_GOOD_TRIALS = 4
SEARCH_KEYS = [key for key, _ in dotted_fields(SearchSettings, "search.")]


@dataclass(frozen=True)
class SearchFile:
    """A search file as it was understood."""

    path: Path
    space: Space
    settings: SearchSettings
    # The run settings that the command line fixed.
    pinned: dict[str, Any]
    # Whether the space has `model.name: screen`.
    asks_for_screen: bool
    edition: str | None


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


def _as_written(stored: Definition) -> dict[str, Any]:
    """A stored study's search file, without its data."""
    base = {key: value for key, value in stored.base.items() if key not in DATA_PATH_KEYS}
    space: dict[str, Any] = {dimension.key: dimension.as_entry() for dimension in stored.dimensions}
    if stored.encoders and "model.name" in space:
        space["model.name"] = SCREENED
    return {"base": base, "space": space, "search": stored.settings.model_dump(mode="json")}


def _as_one_run(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A run config as a search file. One that trains on dev too is scored on dev first, and then refitted."""
    written = run_settings(content, path)
    base = {**written, **written.get("fitted.asked", {}), "fitted.asked": {}, "fitted.to": None, "data.fold_dev": False}
    return {"base": base, "search": {"refit": bool(written.get("data.fold_dev"))}}


def _inherited(earlier: Study, space: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """For `--from`: base is the earlier winner, and the next best trials come first."""
    winner = delivery.winner(earlier)
    if winner is None or winner.state is not State.COMPLETE:
        raise InputError(f"--from {earlier.name}: it has no complete trial yet. Finish it first.")
    # New data has no earlier split to stay true to, and its own size decides whether trials see a sample.
    dropped = (*DATA_PATH_KEYS, "data.fold_dev", "data.split_version", *ALL_ROWS)
    # Nor is its pool the earlier one, so whether that helps is tried anew.
    dropped += ("train.self_training", "train.pool_rows") * bool(winner.config.pool_rows)
    base = {key: value for key, value in winner.config.flat().items() if key not in dropped}
    base["train.evals_per_epoch"] = base["train.evals_per_epoch"] or 1
    entries = dotted_entries(space, base)
    good = [trial for trial in earlier.ranked(earlier.trials) if trial is not winner][:_GOOD_TRIALS]
    starts = [{key: value for key, value in trial.config.flat().items() if key in entries} for trial in good]
    return {"base": base, "space": space, "search": {**settings, "start": [*starts, *settings.get("start", [])]}}


def _content(request: Request, stored: Definition | None, earlier: Study | None) -> tuple[dict[str, Any], str | None]:
    """The sections that hold for this search, and the edition of a shipped file."""
    path, given = request.path, request.space
    content = dict(given) if isinstance(given, Mapping) else read_yaml(path) if given else {}
    edition = digest(content) if isinstance(given, str | Path) and path.resolve().parent == SHIPPED_SPACES else None
    if is_run_config(content) and not content.keys() & set(_SECTIONS):
        content = _as_one_run(content, path)
    if stored and (not given or (edition and stored.edition != edition)):
        # A study goes on with the shipped space that it began with, whatever a later release ships under that name.
        data = {key: value for key, value in _section(content, "base", path).items() if key in DATA_PATH_KEYS}
        content, edition = _as_written(stored), stored.edition
        content["base"].update(data)
    elif stored and stored.started_from:
        # What it inherited stays, whatever has become of the earlier study.
        kept = stored.settings.model_dump(mode="json", include={"start"})
        content.update(base=_as_written(stored)["base"], search={**_section(content, "search", path), **kept})
    elif earlier:
        # A name in the registry is not handed down, since others may deploy whatever appears under it.
        written = _as_written(earlier.definition)
        content = content or {**written, "search": {**written["search"], "register_as": None}}
        content = _inherited(earlier, content.get("space") or {}, _section(content, "search", path))
    return content, edition


def _checked_starts(settings: SearchSettings, space: Space, written: Collection[str], source: str) -> SearchSettings:
    """With each value as the config holds it. A key that the command line took out of the space is passed over."""
    points = []
    for point in settings.start:
        if other := [key for key in point if key not in (*written, *CONDITIONS)]:
            raise InputError(f"{source}: search.start has {other[0]}, which is not searched. Add it to the space.")
        conditions = {key: value for key, value in point.items() if key in CONDITIONS}
        values = {key: value for key, value in point.items() if key not in CONDITIONS}
        checked = parse_config({**space.base.flat(), **values}, f"{source}: search.start").flat()
        points.append({**conditions, **{key: checked[key] for key in values if key in space.keys}})
    return settings.model_copy(update={"start": points})


def read_search_file(
    request: Request, problems: Problems, stored: Definition | None = None, earlier: Study | None = None
) -> SearchFile:
    """Problems go to `problems`, and defaults stand in for the parts that have them.

    `stored` is the definition of the study that this search continues, and `earlier` the study that it starts from.
    """
    path, name, overrides, data = request.path, request.space_name, request.overrides, request.data
    content, edition = _content(request, stored, earlier)
    source = f"{name} and --set" if overrides else str(name)
    for key in content:
        if key not in _SECTIONS:
            hint = suggestion(str(key), _SECTIONS) or " Run settings go under base."
            problems.add(f"{name}: {key} is not a section of a search file ({listing(_SECTIONS)}).{hint}")

    changes = flatten(overrides)
    search_changes = {k.removeprefix("search."): changes.pop(k) for k in list(changes) if k.startswith("search.")}
    settings = SearchSettings()
    with problems.collect():
        # A change to a group, such as `confirm=false`, replaces the file's keys within it.
        kept = {k: v for k, v in _section(content, "search", path).items() if k.partition(".")[0] not in search_changes}
        settings = _parse_settings({**kept, **search_changes}, source)

    base_settings = apply_overrides(anchor_paths(_section(content, "base", path), path.parent), changes, data)
    if stored:
        base_settings = with_defaults(base_settings, stored.defaults)
    try:
        base = parse_config(base_settings, f"{source}: base")
    except InputError as error:
        problems.found += error.args
        base = _valid_part(base_settings)
    space, written = Space(base, []), {}
    with problems.collect():
        space = parse_space(content.get("space") or {}, base, changes.keys(), str(name), path.parent)
        written = dotted_entries(content.get("space") or {}, base.flat())
        settings = _checked_starts(settings, space, written, source)
    pinned = {key: value for key, value in base.flat().items() if key in changes}
    return SearchFile(path, space, settings, pinned, written.get("model.name") == SCREENED, edition)
