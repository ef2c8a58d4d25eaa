"""Turns a finished training into the files of a model folder, and such a folder into a network."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from cls_core import __version__
from cls_core.config.files import config_yaml
from cls_core.config.migrations import FORMAT_VERSION
from cls_core.config.schema import Resolved, RunConfig
from cls_core.models.trained_rows import TrainedRows
from cls_core.runtime.errors import reading
from cls_core.runtime.files import json_bytes
from cls_core.scoring.kinds import problem_to_json
from cls_core.tasks.catalogue import task_for
from cls_core.tasks.interface import Network
from cls_core.tasks.saved_model import (
    CONFIG,
    EXACT_CONFIG,
    MANIFEST,
    METRICS,
    WEIGHTS,
    Description,
    acceptance_files,
    read_weights,
)
from cls_core.training.loop import Trainer


def config_files(asked: RunConfig, resolved: Resolved) -> dict[str, bytes]:
    return {CONFIG: config_yaml(asked), EXACT_CONFIG: config_yaml(asked.replace(resolved.settings()))}


def model_files(trainer: Trainer, asked: RunConfig) -> dict[str, bytes]:
    """The best evaluation's model. The manifest comes last: written in order, it marks the folder whole."""
    dev = {"dev": trainer.best.metrics} if trainer.has_dev else {}
    metrics = {
        **dev,
        "baseline": {"dev": trainer.problem.baseline(trainer.dataset.dev.targets)} if dev else {},
        "rows": {"train": trainer.data_rows, "dev": len(trainer.dataset.dev) * trainer.has_dev},
        "examples_per_second": trainer.examples_per_second,
        "best_step": trainer.best.step,
        "history": [asdict(evaluation) for evaluation in trainer.history] if dev else [],
    }
    support, held = trainer.network.support_files(), trainer.held_out()
    inputs = trainer.dataset.known.inputs.take(trainer.partition.trained)
    trained_rows = TrainedRows.of(
        inputs, list(trainer.config.local_folders().values()), trainer.dataset.known.inputs
    ).files()
    manifest = {
        "format_version": FORMAT_VERSION,
        "clstune_version": __version__,
        "labels": problem_to_json(trainer.problem),
        "columns": asdict(trainer.dataset.columns),
        "calibration": asdict(trainer.calibration()),
        "exact_config": EXACT_CONFIG,
        # Git may take the carriage returns out of a text file, so they do not count.
        "sizes": {name: len(content.replace(b"\r", b"")) for name, content in {**support, **trained_rows}.items()},
    }
    return {
        WEIGHTS: save({name: weight.contiguous() for name, weight in trainer.final_weights().items()}),
        **support,
        **trained_rows,
        **(acceptance_files(held.outcomes, held.targets, held.groups, trainer.problem) if held else {}),
        **config_files(asked, trainer.resolved),
        METRICS: json_bytes(metrics),
        MANIFEST: json_bytes(manifest),
    }


def load_network(folder: Path, description: Description, changes: dict[str, Any] | None = None) -> Network:
    config = description.exact_config.replace(changes or {})
    # New layers draw their first weights, which must not move the caller's generator.
    with torch.random.fork_rng([]):
        network = task_for(config).restore(config, description.problem, description.columns, folder)
    with reading(folder / WEIGHTS):
        network.load_state_dict(read_weights(folder))
    return network
