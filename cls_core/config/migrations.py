"""The one path by which stored files are brought up to date, and its steps for configs and model folders."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from cls_core.runtime.errors import InputError

# Shared by run configs, model folders and studies.
FORMAT_VERSION = 3

Stored = TypeVar("Stored")
Settings = dict[str, Any]
# What a search may fill in from held-out rows, each with its value when nothing is asked.
FITTED_KEYS = {
    "data.fold_dev": False,
    **dict.fromkeys(("train.stop_epoch", "train.stop_step", "train.max_steps")),
    **dict.fromkeys(("train.temperature", "train.threshold", "train.offsets")),
}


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


def fitted_in_format_2(settings: Settings) -> Settings:
    """Format 2 did not mark what a search had fitted. Only a refit's config has such values, and it has no dev."""
    keys = ("data.fold_dev", "train.stop_epoch", "train.temperature", "train.threshold")
    asked = {key: FITTED_KEYS[key] for key in keys if settings.get("data.fold_dev") and settings.get(key)}
    return {"fitted.asked": asked, "fitted.to": None}


def _config_2_to_3(settings: Settings) -> Settings:
    added: Settings = {"data.positive": None, "train.offsets": {}, **fitted_in_format_2(settings)}
    added.update({"data.sample_dev_rows": None, "data.fold_dev_after": None, "train.hold": 0.0})
    if settings.get("task") == "text":
        added.update({"data.outliers": "keep", "data.unreadable": "keep", "data.blanks": "negative"})
        added.update({"data.soft_labels": False, "data.html": False, "data.attributes": [], "data.unlabelled": None})
        added.update({"train.self_training": 0.0, "train.pool_rows": 5000, "data.split_version": 2})
    else:
        # The first configs of format 2 lack these.
        added.update({"model.encoder": "bert", "model.reach": 64, "train.keep_class_shares": False})
    return {**added, **settings}


def upgrade_settings(settings: Settings, version: Any, source: object) -> Settings:
    """A stored config's dotted keys, in today's format."""
    return upgrade(settings, version, {1: _config_1_to_2, 2: _config_2_to_3}, source)


def former_defaults(task: str, version: int) -> Settings:
    """The settings under which a command that names none of them means what it meant in that format."""
    added = upgrade_settings({"task": task}, version, "The folder")
    changed = {"model.name": "sentence-transformers/all-MiniLM-L6-v2", "model.pooling": "mean"}
    return {**added, **changed} if task == "text" and version < 3 else added


def request_version(request: Settings) -> int:
    """Of a training's `request.json`, which did not state it before format 3."""
    return request.get("format_version", 2 if "train.stop_epoch" in request else 1)


def upgrade_checkpoint(checkpoint: Settings) -> Settings | None:
    """None for one of format 1, which lacks the best evaluation's outputs: that training starts again."""
    state = checkpoint["trainer"]
    if "best_readings" in state:
        state.update(best_outputs=state.pop("best_readings"), running_loss=[0.0, 0])
    return checkpoint if "best_outputs" in state else None


def upgrade_weights(weights: Settings) -> Settings:
    """Before format 3, all anchors of a kernel head were labelled rows."""
    anchors = weights.get("head.anchors")
    return weights if anchors is None else {"head.is_unlabelled": anchors.new_zeros(len(anchors)), **weights}


def _manifest_1_to_2(manifest: Settings) -> Settings:
    """Format 1 wrote what the machine chose into its one config, and listed no files."""
    return {**manifest, "exact_config": "config.yaml", "sizes": {}}


def _manifest_2_to_3(manifest: Settings) -> Settings:
    """Of two classes, the second was the positive one."""
    labels = manifest["labels"]
    is_binary = labels["problem"] == "single_label" and len(labels["names"]) == 2
    return {**manifest, "labels": {**labels, "positive": 1 if is_binary else None}}


def upgrade_manifest(manifest: Settings, source: object) -> Settings:
    """The description of a model folder or of an ONNX export, in today's format."""
    return upgrade(manifest, manifest["format_version"], {1: _manifest_1_to_2, 2: _manifest_2_to_3}, source)
