"""The one path by which stored files are brought up to date, and its steps for run configs."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from cls_core.runtime.errors import InputError

# Shared by run configs, model folders and studies.
FORMAT_VERSION = 2

Stored = TypeVar("Stored")
Settings = dict[str, Any]
# A graph config of format 2 is whole without these.
_OPTIONAL_GRAPH_KEYS = {"model.encoder": "bert", "model.reach": 64, "train.keep_class_shares": False}


def upgrade(stored: Stored, version: Any, steps: Mapping[int, Callable[[Stored], Stored]], source: object) -> Stored:
    """Apply the step from each version to the next, starting at `version`."""
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version!r}, and this clstune reads versions up to {FORMAT_VERSION}. "
            "Upgrade clstune to open it."
        )
    for number in range(version, FORMAT_VERSION):
        stored = steps[number](stored)
    return stored


def _config_1_to_2(settings: Settings) -> Settings:
    """Each new key gets the value under which the run stays what it was, whatever the key's default becomes."""
    added: Settings = {"train.stop_epoch": None, "train.smooth": False, "train.contrastive": 0.0}
    added["data.sample_rows"] = None
    if settings.get("task") == "text":
        added.update(dict.fromkeys(("data.test_fraction", "data.group", "data.time", "data.weight")))
        added.update({"data.no_label": [], "data.similar_labels": "keep", "data.first_class": None, "data.sheet": None})
        added.update({"data.split_version": 1, "data.label_names": False})
        added.update({"model.revisions": {}, "model.prefix": "", "model.head": "linear", "train.freeze": 0})
    else:
        added.update({"model.feature_dropout": 0.0, "model.smoothing": 0.0, "train.self_training": 0.0})
    return {**added, **settings}


def upgrade_settings(settings: Settings, version: Any, source: object) -> Settings:
    """A stored config's dotted keys, in today's format."""
    settings = upgrade(settings, version, {1: _config_1_to_2}, source)
    return {**_OPTIONAL_GRAPH_KEYS, **settings} if settings.get("task") == "graph" else settings
