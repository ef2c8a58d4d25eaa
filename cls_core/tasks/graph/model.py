"""Graph-BERT (Zhang et al. 2020): BERT layers over a node and its most intimate nodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertLayer

from cls_core.config.schema import GraphConfig
from cls_core.data.dataset import Inputs
from cls_core.runtime.files import json_bytes
from cls_core.tasks.dropout import use_cheap_dropout
from cls_core.tasks.graph.nodes import Graph, Nodes
from cls_core.tasks.graph.structure import MAX_HOPS
from cls_core.tasks.heads import Head
from cls_core.tasks.interface import Batch, Network

SCHEMA_FILE = "graph.json"
_INIT_STD = 0.02


@dataclass(frozen=True)
class Schema:
    """What the network knows of the graph that it was trained on."""

    feature_count: int
    feature_names: list[str] | None
    # Sorted. All other roles share one embedding.
    roles: list[int]


def _bags(name: str, matrix: sparse.csr_array) -> dict[str, np.ndarray]:
    return {
        f"{name}_columns": matrix.indices.astype(np.int64),
        f"{name}_starts": matrix.indptr[:-1].astype(np.int64),
        f"{name}_values": matrix.data.astype(np.float32),
    }


class SparseLinear(nn.Module):
    """A linear map of sparse rows: node features are mostly zeros."""

    def __init__(self, features: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.weight = nn.Parameter(torch.randn(features, outputs) * _INIT_STD)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, batch: Batch, name: str) -> Tensor:
        columns, starts, values = (batch[f"{name}_{part}"] for part in ("columns", "starts", "values"))
        values = self.dropout(values)
        return functional.embedding_bag(columns, self.weight, starts, mode="sum", per_sample_weights=values) + self.bias


@dataclass(frozen=True)
class NodeExamples:
    """Nodes as sequences: each node, then its most intimate nodes."""

    nodes: Nodes
    config: GraphConfig
    known_roles: np.ndarray

    @cached_property
    def sizes(self) -> np.ndarray:
        # Its tokens are tens of times cheaper than a text's, so a whole sequence counts as one.
        return np.ones(len(self.nodes), dtype=int)

    @cached_property
    def _roles(self) -> np.ndarray:
        roles = self.nodes.graph.roles(self.config.data.wl_rounds)
        places = np.searchsorted(self.known_roles, roles).clip(max=len(self.known_roles) - 1)
        return np.where(self.known_roles[places] == roles, places + 1, 0)

    def batch(self, indices: np.ndarray) -> Batch:
        graph, targets = self.nodes.graph, self.nodes.indices[indices]
        contexts = graph.contexts(self.config.data.neighbours)
        members = np.column_stack([targets, contexts.nodes[targets]])
        mask = members >= 0
        members = np.where(mask, members, targets[:, None])
        # Each node's features are projected once, however many sequences it is in.
        distinct, places = np.unique(members, return_inverse=True)
        arrays = {
            **_bags("nodes", graph.features[distinct]),
            "members": places.reshape(members.shape),
            "mask": mask,
            "roles": self._roles[members],
            "hops": np.pad(contexts.hops[targets], ((0, 0), (1, 0))).astype(np.int64),
        }
        if self.config.model.residual == "raw":
            arrays.update(_bags("residual", graph.features[targets]))
        elif self.config.model.residual == "graph_raw":
            arrays.update(_bags("residual", graph.smoothing[targets] @ graph.features))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


class GraphBert(Network):
    """Embeds each member of a sequence by its features, role, rank and distance, and averages the last layer."""

    def __init__(self, config: GraphConfig, schema: Schema, outputs: int) -> None:
        super().__init__()
        self.config, self.schema = config, schema
        settings, size = config.model, config.model.hidden_size
        architecture = BertConfig(
            hidden_size=size,
            intermediate_size=settings.feed_forward_size,
            num_attention_heads=settings.heads,
            hidden_dropout_prob=settings.dropout,
            attention_probs_dropout_prob=settings.attention_dropout,
        )
        architecture._attn_implementation = "eager"
        self.projection = SparseLinear(schema.feature_count, size, settings.feature_dropout)
        self.role_embedding = nn.Embedding(len(schema.roles) + 1, size)
        self.rank_embedding = nn.Embedding(config.data.neighbours + 1, size)
        self.hop_embedding = nn.Embedding(MAX_HOPS + 1, size)
        self.norm = nn.LayerNorm(size, eps=architecture.layer_norm_eps)
        self.dropout = nn.Dropout(settings.dropout)
        self.layers = nn.ModuleList(BertLayer(architecture, layer_idx=index) for index in range(settings.layers))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=_INIT_STD)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)
        has_residual = settings.residual != "none"
        self.state_residual = (
            SparseLinear(schema.feature_count, size, settings.feature_dropout) if has_residual else None
        )
        self.logit_residual = (
            SparseLinear(schema.feature_count, outputs, settings.feature_dropout) if has_residual else None
        )
        self.head = Head(size, outputs)
        self.uses_context = settings.smoothing > 0
        # The smoothed readings of a whole graph, until the weights may change.
        self._smoothed: tuple[Graph, np.ndarray] | None = None
        if config.train.fast:
            use_cheap_dropout(self)

    def encode(self, inputs: Nodes) -> NodeExamples:
        return NodeExamples(inputs, self.config, np.array(self.schema.roles, dtype=np.int64))

    def features(self, batch: Batch) -> Tensor:
        mask = batch["mask"]
        tokens = functional.embedding(batch["members"], self.projection(batch, "nodes"))
        tokens = tokens + self.role_embedding(batch["roles"]) + self.hop_embedding(batch["hops"])
        states = self.dropout(self.norm(tokens + self.rank_embedding.weight))
        residual = self.state_residual(batch, "residual").unsqueeze(1) if self.state_residual else 0
        attention_mask = torch.where(mask, 0.0, -torch.inf)[:, None, None, :]
        for layer in self.layers:
            states = layer(states, attention_mask) + residual
        return (states * mask.unsqueeze(-1)).sum(dim=1) / mask.sum(dim=1, keepdim=True)

    def logits(self, features: Tensor, batch: Batch) -> Tensor:
        logits = self.head(features)
        return logits + self.logit_residual(batch, "residual") if self.logit_residual else logits

    def in_context(self, inputs: Nodes, read: Callable[[Inputs], np.ndarray]) -> np.ndarray:
        if not self.uses_context:
            return read(inputs)
        graph, kept = inputs.graph, self._smoothed
        if kept is None or kept[0] is not graph:
            readings = read(Nodes(graph, np.arange(len(graph.ids))))
            readings[:, :-1] = graph.spread(readings[:, :-1], self.config.model.smoothing)
            self._smoothed = kept = graph, readings
        return kept[1][inputs.indices]

    def train(self, mode: bool = True) -> Self:
        self._smoothed = None if mode else self._smoothed
        return super().train(mode)

    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        inputs = [self.projection, self.role_embedding, self.rank_embedding, self.hop_embedding, self.norm]
        groups: list[list[nn.Module | None]] = [[layer] for layer in self.layers]
        groups = [[*inputs, self.state_residual], *groups, [self.head, self.logit_residual]]
        return [[parameter for module in group if module for parameter in module.parameters()] for group in groups]

    @contextmanager
    def attack_target(self, batch: Batch) -> Iterator[tuple[nn.Parameter, slice]]:
        yield self.projection.weight, slice(None)

    def support_files(self) -> dict[str, bytes]:
        return {SCHEMA_FILE: json_bytes(asdict(self.schema))}
