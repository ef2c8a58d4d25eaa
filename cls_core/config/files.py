"""Run configs from YAML files and `--set`, with errors that name the key, and back to YAML."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from cls_core.config.schema import CONFIG_CLASSES, CONFIG_FORMAT_VERSION, DATA_PATH_KEYS, RunConfig, nest
from cls_core.data.formats.decoding import open_text
from cls_core.runtime.errors import InputError, Problems, suggestion

HUB_PREFIX = "hf://"
_SECTIONS = ("data", "model", "train", "adversarial")


def _yaml() -> YAML:
    # YAML 1.2: `2e-5` is a number and `no` is a word.
    return YAML(typ="safe", pure=True)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with open_text(path) as text:
            content = _yaml().load(text.read())
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{place}: not valid YAML ({problem}). Indent with spaces; name each key once.") from None
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{path}: expected `key: value` lines, with a space after each colon.")
    return content or {}


def flatten(content: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in content.items():
        key = f"{prefix}{name}"
        if value is None and key in _SECTIONS:
            continue
        found = flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        if repeated := found.keys() & settings.keys():
            raise InputError(f"{min(repeated)} is given twice, nested and dotted. Remove one.")
        settings.update(found)
    return settings


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as train.epochs=3.")
        try:
            settings.update(flatten({key.strip(): _yaml().load(text)}))
        except YAMLError:
            raise InputError(f"--set {assignment}: the value is not valid YAML. Put it in quotes.") from None
    return settings


def anchor_path(key: str, value: Any, folder: Path) -> Any:
    """Make a path absolute, since trials and later commands run in other folders."""
    if not isinstance(value, str | Path) or key not in (*DATA_PATH_KEYS, "model.name"):
        return value
    if str(value).startswith(HUB_PREFIX):
        return value
    path = (folder / Path(value).expanduser()).resolve()
    is_hub_model = key == "model.name" and not path.is_dir() and not str(value).startswith((".", "~"))
    return str(value) if is_hub_model else str(path)


def anchor_paths(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {key: anchor_path(key, value, folder) for key, value in settings.items()}


def apply_overrides(
    settings: Mapping[str, Any], overrides: Mapping[str, Any] | None, data: str | Path | None = None
) -> dict[str, Any]:
    """Lay the command line over a file's settings. New data replaces all of the file's splits."""
    changes = flatten(overrides or {})
    if data is not None:
        changes["data.path"] = data
    replaced = DATA_PATH_KEYS if changes.get("data.path") else ()
    kept = {key: value for key, value in settings.items() if key not in replaced}
    return {**kept, **anchor_paths(changes, Path.cwd())}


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
    same_name = [other for other in valid if other.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean {same_name[0]}?" if same_name else suggestion(key, valid)
    return f"{source}: {key} is not a setting.{hint or ' See docs/config.md for all keys.'}"


def check_format_version(version: Any, supported: int, source: object) -> None:
    if version != supported:
        raise InputError(
            f"{source} has format version {version!r}, and this clstune reads version {supported}. "
            "Upgrade clstune to open it."
        )


def parse_config(settings: Mapping[str, Any], source: str = "config") -> RunConfig:
    """Validate nested or dotted settings, and report every problem at once."""
    given = flatten(settings)
    check_format_version(given.pop("format_version", CONFIG_FORMAT_VERSION), CONFIG_FORMAT_VERSION, source)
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


def load_config(
    path: str | Path | None = None, overrides: Mapping[str, Any] | None = None, data: str | Path | None = None
) -> RunConfig:
    settings = anchor_paths(flatten(read_yaml(Path(path))), Path(path).parent) if path else {}
    if any(key.startswith(("base.", "space.")) for key in settings):
        raise InputError(f"{path} is a search file. Run it with: python -m tune.search --space {path}")
    source = " and ".join(filter(None, [str(path or ""), "--set" if overrides else ""])) or "config"
    return parse_config(apply_overrides(settings, overrides, data), source)


def config_yaml(config: RunConfig) -> bytes:
    writer, stream = YAML(), io.BytesIO()
    writer.width = 4096
    writer.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    writer.dump({"format_version": CONFIG_FORMAT_VERSION, **config.model_dump(mode="json")}, stream)
    return stream.getvalue()
