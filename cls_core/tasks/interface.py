"""What training, prediction and search need of a task. Nothing outside a task's package asks which it is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Columns, Dataset, Inputs, Split
from cls_core.runtime.errors import Problems
from cls_core.scoring.metrics import choose_metric
from cls_core.scoring.problem import Labels

Batch = Mapping[str, Tensor]
ConfigT = TypeVar("ConfigT", bound=RunConfig)


class Examples(Protocol):
    """Inputs encoded for one network."""

    @property
    def sizes(self) -> np.ndarray:
        """Tokens per example, so that inference can batch like with like."""

    def batch(self, indices: np.ndarray) -> Batch: ...


class Head(nn.Linear):
    """A linear map of centred features. Uncentred, a large common offset would turn dropout into loud noise."""

    centre: Tensor

    def __init__(self, features: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__(features, outputs)
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)
        self.register_buffer("centre", torch.zeros(features))
        self.dropout = nn.Dropout(dropout)

    def forward(self, input: Tensor) -> Tensor:
        # bf16 logits would tie, and round a regression to two digits.
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(self.dropout(input.float() - self.centre))


class Network(nn.Module, ABC):
    """Maps a batch to one row of logits per example, through a linear `head`."""

    head: Head

    @abstractmethod
    def encode(self, inputs: Any) -> Examples: ...

    @abstractmethod
    def features(self, batch: Batch) -> Tensor:
        """The head's input."""

    @abstractmethod
    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        """The embeddings, each layer from the bottom up, and last the head."""

    @abstractmethod
    def attack_target(self, batch: Batch) -> tuple[nn.Parameter, Tensor | slice]:
        """The table that adversarial training moves, and the rows of it that this batch reads."""

    @abstractmethod
    def support_files(self) -> dict[str, bytes]:
        """What `Task.restore` needs beside the weights."""

    def cast_for_inference(self, dtype: torch.dtype) -> None:
        """Cast, once, the weights that autocast would cast on every call."""

    def complete_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights that a restored network takes, from a `state_dict` of this one."""
        return weights


@dataclass(frozen=True)
class Setup:
    network: Network
    train: Examples
    dev: Examples
    # Equal for setups whose untrained features are equal; None where the seed decides them.
    features_key: Hashable | None = None


@dataclass(frozen=True)
class Source:
    """A file or folder to predict on or score, and how to read it."""

    path: str | Path
    trained_on: Columns
    chosen: Columns
    encoding: str | None = None


NetworkT = TypeVar("NetworkT", bound=Network)


class Task(ABC, Generic[ConfigT, NetworkT]):
    @abstractmethod
    def read_dataset(self, config: ConfigT) -> Dataset: ...

    @abstractmethod
    def prepare(self, dataset: Dataset, configs: Sequence[ConfigT]) -> Dataset:
        """Check that each config's model suits the data, and do the work that the configs share."""

    def simplify(self, config: ConfigT, dataset: Dataset) -> ConfigT:
        """One config for all those that train the same model on this data."""
        return config

    @abstractmethod
    def build(self, config: ConfigT, dataset: Dataset) -> Setup: ...

    @abstractmethod
    def restore(self, config: ConfigT, labels: Labels, folder: Path) -> NetworkT:
        """A saved network, ready to take its weights."""

    @abstractmethod
    def read_inputs(self, network: NetworkT, source: Source, block_rows: int) -> Iterator[Inputs]:
        """Every row of a file, in order, a block at a time."""

    @abstractmethod
    def read_labelled(self, network: NetworkT, source: Source, labels: Labels) -> tuple[Split, list[str]]:
        """The rows of a file that can be scored, and notes on the others."""

    @abstractmethod
    def as_inputs(self, network: NetworkT, values: Any, columns: Columns) -> Inputs:
        """The argument of `Predictor.predict`."""


def task_for(config: RunConfig) -> Task[Any, Any]:
    if config.task == "graph":
        from cls_core.tasks.graph.task import GraphTask

        return GraphTask()
    from cls_core.tasks.text.task import TextTask

    return TextTask()


def read_dataset(config: RunConfig) -> Dataset:
    return task_for(config).read_dataset(config)


def prepare_dataset(dataset: Dataset, configs: Sequence[RunConfig]) -> Dataset:
    """Every check that needs both the data and the configs. Training can start after it."""
    problems = Problems()
    problem = dataset.labels.problem
    for config in configs:
        with problems.collect():
            choose_metric(config.train.metric, problem)
        if config.train.class_weights != "none" and problem == "regression":
            problems.add("train.class_weights has no meaning for regression. Remove it.")
        if config.train.threshold is not None and problem != "multi_label":
            problems.add(f"train.threshold is for multi-label data, and this is {problem}. Remove it.")
    with problems.collect():
        dataset = task_for(configs[0]).prepare(dataset, configs)
    problems.raise_if_any()
    return dataset


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cuda":
        # Pinned, so that the copy does not wait for the kernels already queued.
        return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
    return {name: tensor.to(device) for name, tensor in batch.items()}
