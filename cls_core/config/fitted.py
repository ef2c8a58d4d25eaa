"""Keeps what a search fitted to some rows, such as a temperature or a last epoch, from following a config elsewhere."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cls_core.config.fields import Role
from cls_core.config.migrations import FITTED_KEYS
from cls_core.config.schema import CONFIG_CLASSES, DATA_PATH_KEYS, PATH_KEYS, REVISIONS, RunConfig
from cls_core.runtime.files import digest

_HARDWARE_KEYS = ("train.device", "train.precision", "train.threads")


def _seal(config: RunConfig, rows: str) -> str:
    """Defaults are left out, so that a key which a later release adds changes nothing."""
    ignored = (*FITTED_KEYS, *DATA_PATH_KEYS, REVISIONS, *config.keys_with(Role.RESOLVED))
    defaults = CONFIG_CLASSES[config.task]().flat()
    recipe = {
        key: Path(value).name if key in PATH_KEYS else value
        for key, value in config.effective().items()
        if key not in ignored and value != defaults[key]
    }
    return digest([rows, recipe])


def marked_as_fitted(config: RunConfig, fitted: Mapping[str, Any], rows: str) -> dict[str, Any]:
    """The settings that put the `fitted` values into a config. `rows` is the fingerprint of train and dev."""
    asked = {key: value for key, value in config.flat().items() if fitted.get(key, value) != value}
    return {**fitted, "fitted.asked": asked, "fitted.to": _seal(config.replace(fitted), rows)} if asked else {}


def without_fitted(config: RunConfig) -> RunConfig:
    return config.replace({**config.fitted.asked, "fitted.asked": {}, "fitted.to": None})


def is_outdated(config: RunConfig, rows: str) -> bool:
    """Whether it holds values that were fitted to other rows, or under other settings."""
    return bool(config.fitted.asked) and config.fitted.to not in (None, _seal(config, rows))


def after_changes(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The `fitted` section of a file, once the user has changed some of its settings."""
    if not settings.get("fitted.asked"):
        return {}
    # Where there is a digest, it tells whether other paths hold the same rows.
    harmless = (*_HARDWARE_KEYS, *(PATH_KEYS if settings.get("fitted.to") else ()))
    is_changed = any(settings.get(key) != value for key, value in changes.items() if key not in harmless)
    asked = {key: value for key, value in settings["fitted.asked"].items() if key not in changes}
    return {"fitted.asked": asked, "fitted.to": "other settings" if is_changed else settings.get("fitted.to")}
