"""The model folder's format."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core import __version__
from cls_core.config.files import check_format_version, config_yaml, parse_config, read_yaml
from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Columns
from cls_core.runtime.errors import InputError, first_line
from cls_core.runtime.files import json_bytes, write_file
from cls_core.scoring.decisions import Calibration
from cls_core.scoring.problem import Labels

if TYPE_CHECKING:
    from cls_core.tasks.interface import Network
    from cls_core.training.loop import Trainer

MODEL_FORMAT_VERSION = 1
MANIFEST = "clstune.json"
CONFIG = "config.yaml"
WEIGHTS = "model.safetensors"
METRICS = "metrics.json"


@dataclass(frozen=True)
class Description:
    config: RunConfig
    labels: Labels
    columns: Columns
    calibration: Calibration


def model_files(trainer: Trainer) -> dict[str, bytes]:
    """The best evaluation's model. The manifest comes last: written in order, it marks the folder whole."""
    from safetensors.torch import save

    weights = trainer.network.complete_weights(trainer.best_weights)
    dev = {} if trainer.config.data.fold_dev else {"dev": trainer.best.metrics}
    metrics = {
        **dev,
        "examples_per_second": trainer.examples_per_second,
        "best_step": trainer.best.step,
        "history": [asdict(evaluation) for evaluation in trainer.history] if dev else [],
    }
    manifest = {
        "format_version": MODEL_FORMAT_VERSION,
        "clstune_version": __version__,
        "labels": asdict(trainer.dataset.labels),
        "columns": asdict(trainer.dataset.columns),
        "calibration": asdict(trainer.best_calibration()),
    }
    return {
        WEIGHTS: save({name: weight.contiguous() for name, weight in weights.items()}),
        **trainer.network.support_files(),
        CONFIG: config_yaml(trainer.config),
        METRICS: json_bytes(metrics),
        MANIFEST: json_bytes(manifest),
    }


def is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_description(folder: Path) -> Description:
    if not is_complete(folder):
        hint = f" Did you mean {folder / 'model'}?" if is_complete(folder / "model") else ""
        raise InputError(
            f"{folder} is not a model folder: it has no {MANIFEST}.{hint} Give the folder that a finished "
            "training or search wrote."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_format_version(manifest["format_version"], MODEL_FORMAT_VERSION, folder)
        return Description(
            parse_config(read_yaml(folder / CONFIG), str(folder / CONFIG)),
            Labels(**manifest["labels"]),
            Columns(tuple(manifest["columns"]["text"]), manifest["columns"]["label"]),
            Calibration(**manifest["calibration"]),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged ({first_line(error)}). Copy the folder again.") from None


def load_network(folder: Path, config: RunConfig, labels: Labels) -> Network:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from cls_core.tasks.interface import task_for

    network = task_for(config).restore(config, labels, folder)
    try:
        network.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{folder / WEIGHTS} is damaged ({first_line(error)}). Copy the folder again.") from None
    return network


def read_metrics(folder: Path) -> dict[str, Any]:
    return json.loads((folder / METRICS).read_bytes())


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    write_file(folder / METRICS, json_bytes(metrics))
