"""A model folder's files, which are read whole and brought up to date, or not at all. Imports no torch."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from cls_core.config.files import read_stored_config
from cls_core.config.migrations import upgrade_manifest, upgrade_weights
from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Columns
from cls_core.runtime.errors import InputError, reading
from cls_core.runtime.files import json_bytes, write_file
from cls_core.scoring.acceptance import Acceptance
from cls_core.scoring.drift import Profile
from cls_core.scoring.kinds import problem_from_json
from cls_core.scoring.problem import Calibration, Problem, ScoredRows

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST = "clstune.json"
CONFIG = "config.yaml"
EXACT_CONFIG = "exact_config.yaml"
WEIGHTS = "model.safetensors"
METRICS = "metrics.json"
ACCEPTANCE = "acceptance.json"
PROFILE = "profile.json"

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Description:
    """All that a model folder says of its model."""

    # What was asked, and the same with what the machine made of it.
    config: RunConfig
    exact_config: RunConfig
    problem: Problem
    columns: Columns
    calibration: Calibration


def is_model_folder(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_description(folder: Path) -> Description:
    if not is_model_folder(folder):
        hint = f" Did you mean {folder / 'model'}?" if is_model_folder(folder / "model") else ""
        hint = " Of the commands, only predict runs an ONNX export." if (folder / "model.onnx").is_file() else hint
        raise InputError(
            f"{folder} is not a model folder: it has no {MANIFEST}.{hint} Give the folder that a finished "
            "training or search wrote."
        )
    with reading(folder / MANIFEST):
        manifest = upgrade_manifest(json.loads((folder / MANIFEST).read_bytes()), folder)
        for name, size in manifest["sizes"].items():
            # A tokenizer that lacks one of its files still loads, with other rules.
            if not (folder / name).is_file() or (folder / name).stat().st_size < size:
                raise InputError(f"{folder / name} is damaged (missing or cut short). Copy the folder again.")
        return Description(
            read_stored_config(folder / CONFIG),
            read_stored_config(folder / manifest["exact_config"]),
            problem_from_json(manifest["labels"]),
            Columns.from_json(manifest["columns"]),
            Calibration(**manifest["calibration"]),
        )


def read_weights(folder: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    with reading(folder / WEIGHTS):
        return upgrade_weights(load_file(folder / WEIGHTS))


def weights_under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def read_metrics(folder: Path) -> dict[str, Any]:
    with reading(folder / METRICS):
        return json.loads((folder / METRICS).read_bytes())


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    write_file(folder / METRICS, json_bytes(metrics))


def acceptance_files(
    outcomes: ScoredRows, targets: np.ndarray, groups: np.ndarray, problem: Problem
) -> dict[str, bytes]:
    """What a model folder keeps of its held-out predictions."""
    acceptance = Acceptance.of(outcomes, ~problem.mistakes(outcomes.predicted, targets), groups)
    if acceptance is None:
        return {}
    if outcomes.shortfalls is not None:
        acceptance = acceptance.with_recalls(outcomes.shortfalls, problem.dense(targets), groups)
    profile = Profile.of(outcomes, targets, groups, problem)
    return {PROFILE: json_bytes(asdict(profile)), ACCEPTANCE: json_bytes(asdict(acceptance))}


def _read_held_out(path: Path, purpose: str, build: Callable[[dict[str, Any]], Kept]) -> Kept:
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no record of held-out predictions. {purpose} needs a model that predicts labels, from "
            "a search or from a training with a dev set. Train it again if it is an older one."
        )
    with reading(path):
        return build(json.loads(path.read_bytes()))


def read_acceptance(folder: Path) -> Acceptance:
    return _read_held_out(folder / ACCEPTANCE, "A least precision or recall", Acceptance.from_json)


def read_profile(folder: Path) -> Profile:
    return _read_held_out(folder / PROFILE, "Monitoring", lambda stored: Profile(**stored))
