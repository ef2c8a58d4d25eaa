"""Run configs from YAML files and `--set`, with errors that name the key, and back to YAML."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cls_core.config.fields import nest
from cls_core.config.fitted import after_changes
from cls_core.config.migrations import FORMAT_VERSION, upgrade_settings
from cls_core.config.schema import CONFIG_CLASSES, DATA_PATH_KEYS, PATH_KEYS, RunConfig
from cls_core.config.yaml_text import parse_yaml, read_yaml, yaml_bytes
from cls_core.runtime.errors import InputError, Problems, listing
from cls_core.runtime.files import moved

HUB_PREFIX = "hf://"
_SECTIONS = ("data", "model", "train", "adversarial", "fitted")
# Their values are mappings from the user's own names, and not groups of settings.
_MAPPINGS = ("model.revisions", "train.class_weights", "train.offsets", "fitted.asked")
_LENGTH_KEYS = ("train.max_steps", "train.stop_step", "train.stop_epoch")
# What only a YAML file gives a meaning to: comments, anchors, aliases, tags, block texts and `key: value`.
_FILE_SYNTAX = re.compile(r"^\s*([#&*!|>%@`,]|[-?:](\s|$)|---|\.\.\.)|\s#|:(\s|$)|^\s+$")


def flatten(content: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in content.items():
        key = f"{prefix}{name}"
        if value is None and key in _SECTIONS:
            continue
        found = flatten(value, f"{key}.") if isinstance(value, Mapping) and key not in _MAPPINGS else {key: value}
        if repeated := found.keys() & settings.keys():
            raise InputError(f"{min(repeated)} is given twice, nested and dotted. Remove one.")
        settings.update(found)
    return settings


def _assigned_value(text: str, source: str) -> Any:
    """Numbers, words, quoted texts, lists and `{...}` are YAML. Anything else is the text as it was typed."""
    if text.lstrip().startswith(("[", "{", "'", '"')):
        return parse_yaml(text, source)
    value = text if _FILE_SYNTAX.search(text) else parse_yaml(text, source)
    # YAML would make a date of a column named 2024-01-31.
    return value if value is None or isinstance(value, str | int | float) else text


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip() or not text:
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as train.epochs=3. To unset a key, give null.")
        settings.update(flatten({key.strip(): _assigned_value(text, f"--set {assignment[:100]}")}))
    return settings


def anchor_path(key: str, value: Any, folder: Path) -> Any:
    """Make a path absolute, since trials and later commands run in other folders."""
    if isinstance(value, list | tuple) and key in DATA_PATH_KEYS:
        return [anchor_path(key, path, folder) for path in value]
    if not isinstance(value, str | Path) or key not in PATH_KEYS:
        return value
    if str(value).startswith(HUB_PREFIX):
        return value
    path = (folder / Path(value).expanduser()).resolve()
    is_hub_model = key not in DATA_PATH_KEYS and not path.is_dir() and not str(value).startswith((".", "~"))
    return str(value) if is_hub_model else str(path)


def anchor_paths(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {key: anchor_path(key, value, folder) for key, value in settings.items()}


def apply_overrides(
    settings: Mapping[str, Any], overrides: Mapping[str, Any] | None, data: str | Path | None = None
) -> dict[str, Any]:
    """Lay the command line over a file's settings, none of which may then overrule it."""
    changes = flatten(overrides or {})
    if data is not None:
        changes["data.path"] = data
    changes = anchor_paths(changes, Path.cwd())
    if changes.keys() & {"train.epochs", "train.max_steps"}:
        changes = {**{key: None for key in _LENGTH_KEYS if key in settings}, **changes}
    replaced: list[str] = []
    if training := {key: changes[key] for key in ("data.path", "data.train") if changes.get(key)}:
        # New training data replaces all of the file's splits, and has no earlier split to stay true to.
        is_new = any(settings.get(key) != path for key, path in training.items())
        replaced = [*DATA_PATH_KEYS, *(["data.split_version"] if is_new else [])]
    kept = {key: value for key, value in settings.items() if key not in replaced}
    return {**kept, **after_changes(settings, changes), **changes}


def describe_errors(error: ValidationError, source: str, valid_keys: Iterable[str], prefix: str = "") -> list[str]:
    """One line for each key that pydantic refused."""
    valid = list(valid_keys)
    problems: dict[str, str] = {}
    for detail in error.errors():
        path = prefix + ".".join(str(part) for part in detail["loc"])
        if detail["type"] == "extra_forbidden":
            problems[path] = unknown_key(path, source, valid)
            continue
        key = max((key for key in valid if f"{path}.".startswith(f"{key}.")), key=len, default=path)
        reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if detail["type"] == "model_type":
            reason = "it should hold `key: value` settings"
        hint = " To leave it unset, write null." if str(detail["input"]).lower() == "none" else ""
        problems.setdefault(key, f"{source}: {key} cannot be {detail['input']!r}: {reason}.{hint}")
    return list(problems.values())


def unknown_key(key: str, source: str, valid_keys: Iterable[str]) -> str:
    valid = list(valid_keys)
    # By the name alone, since the section that all keys share would make any two look alike.
    by_name = {other.rpartition(".")[2]: other for other in reversed(valid)}
    nearest = [by_name[name] for name in get_close_matches(key.rpartition(".")[2], by_name, 1, 0.7)]
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return f"{source}: {key} is not a setting.{hint or ' See docs/config.md for all keys.'}"


def parse_config(settings: Mapping[str, Any], source: str = "config") -> RunConfig:
    """Validate nested or dotted settings, and report every problem at once."""
    given = flatten(settings)
    task = given.get("task", "text")
    if not isinstance(task, str) or task not in CONFIG_CLASSES:
        raise InputError(f"{source}: task cannot be {task!r}: choose {' or '.join(CONFIG_CLASSES)}.")
    config_class = CONFIG_CLASSES[task]
    valid = config_class().flat()
    problems = Problems()
    for key in [key for key in given if key not in valid]:
        problems.add(unknown_key(key, source, valid))
        del given[key]
    try:
        config = config_class.model_validate(nest({**config_class.task_defaults, **given}))
    except ValidationError as error:
        raise InputError(*problems.found, *describe_errors(error, source, valid)) from None
    problems.raise_if_any()
    return config


def _stored_settings(settings: dict[str, Any], source: Path) -> dict[str, Any]:
    """A config that clstune wrote, brought up to date. It must be whole: a default could be another model's."""
    folder = settings.pop("working_folder", None)
    settings = upgrade_settings(settings, settings.pop("format_version"), source)
    kind = CONFIG_CLASSES.get(str(settings.get("task")), CONFIG_CLASSES["text"])
    if missing := [key for key in kind().flat() if key not in settings]:
        raise InputError(
            f"{source} is not whole: it lacks {listing(missing, 3)}. Restore it from a copy. "
            "A config written by hand, which may leave keys out, has no format_version line."
        )

    def followed(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(followed, path))
        return moved(path, folder, Path.cwd()) if isinstance(path, str) and not Path(path).exists() else path

    settings.update({key: followed(settings[key]) for key in PATH_KEYS if key in settings and isinstance(folder, str)})
    return settings


def read_stored_config(path: Path) -> RunConfig:
    settings = flatten(read_yaml(path))
    if "format_version" not in settings:
        raise InputError(f"{path} is not whole: it lacks format_version. Restore it from a copy.")
    return parse_config(_stored_settings(settings, path), str(path))


def is_run_config(content: Mapping[str, Any]) -> bool:
    """As opposed to a search file."""
    return any(str(key).partition(".")[0] in (*_SECTIONS, "format_version") for key in content)


def run_settings(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A run config's dotted keys, up to date. Its relative paths start from the folder of `path`."""
    settings = flatten(content)
    return anchor_paths(_stored_settings(settings, path) if "format_version" in settings else settings, path.parent)


def with_defaults(settings: Mapping[str, Any], defaults: Mapping[str, Any] | None) -> dict[str, Any]:
    """Those of another task do not apply."""
    applies = defaults and defaults["task"] == settings.get("task", "text")
    return {**(defaults if defaults and applies else {}), **settings}


def load_config(
    config: str | Path | Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: str | Path | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> RunConfig:
    """`defaults` stand in for the schema's own."""
    name = "config" if isinstance(config, Mapping) else str(config or "")
    content = config if isinstance(config, Mapping) else read_yaml(Path(config)) if config else {}
    if any(key.startswith(("base.", "space.")) for key in flatten(content)):
        raise InputError(f"{name} is a search file. Run it with: clstune search --space {name}")
    source = " and ".join(filter(None, [name, "--set" if overrides else ""])) or "config"
    return parse_config(
        with_defaults(apply_overrides(run_settings(content, Path(name)), overrides, data), defaults), source
    )


def config_yaml(config: RunConfig) -> bytes:
    """`working_folder` lets the config find its data again after that folder has moved."""
    settings = config.model_dump(mode="json")
    return yaml_bytes({"format_version": FORMAT_VERSION, **settings, "working_folder": str(Path.cwd())})
