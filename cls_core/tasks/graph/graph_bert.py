"""Graph-BERT (Zhang et al. 2020): BERT layers over a node and its most intimate nodes."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertLayer

from cls_core.config.schema import GraphConfig
from cls_core.tasks.dropout import use_cheap_dropout
from cls_core.tasks.graph.network import INIT_STD, NodeExamples, NodeNetwork, Schema, SparseLinear, bags
from cls_core.tasks.graph.nodes import Graph, Nodes
from cls_core.tasks.graph.structure import MAX_HOPS
from cls_core.tasks.heads import Head
from cls_core.tasks.interface import Batch


class GraphBert(NodeNetwork):
    """Embeds each member of a sequence by its features, role, rank and distance, and averages the last layer."""

    def __init__(self, config: GraphConfig, schema: Schema, outputs: int) -> None:
        super().__init__(config, schema)
        settings, size = config.model, config.model.hidden_size
        architecture = BertConfig(
            hidden_size=size,
            intermediate_size=settings.feed_forward_size,
            num_attention_heads=settings.heads,
            hidden_dropout_prob=settings.dropout,
            attention_probs_dropout_prob=settings.attention_dropout,
        )
        architecture._attn_implementation = "eager"
        self.role_embedding = nn.Embedding(len(schema.roles) + 1, size)
        self.rank_embedding = nn.Embedding(config.data.neighbours + 1, size)
        self.hop_embedding = nn.Embedding(MAX_HOPS + 1, size)
        self.norm = nn.LayerNorm(size, eps=architecture.layer_norm_eps)
        self.dropout = nn.Dropout(settings.dropout)
        self.layers = nn.ModuleList(BertLayer(architecture, layer_idx=index) for index in range(settings.layers))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=INIT_STD)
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
        if config.train.fast:
            use_cheap_dropout(self)

    def role_numbers(self, graph: Graph) -> np.ndarray:
        """Each node's row of the role embedding."""
        roles, known = graph.roles(self.config.data.wl_rounds), np.array(self.schema.roles, dtype=np.int64)
        places = np.searchsorted(known, roles).clip(max=len(known) - 1)
        return np.where(known[places] == roles, places + 1, 0)

    def _arrays(self, graph: Graph, roles: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Nodes as sequences: each node, then its most intimate nodes."""
        contexts = graph.contexts(self.config.data.neighbours)
        members = np.column_stack([targets, contexts.nodes[targets]])
        mask = members >= 0
        members = np.where(mask, members, targets[:, None])
        # Each node's features are projected once, however many sequences it is in.
        distinct, places = np.unique(members, return_inverse=True)
        arrays = {
            **bags("nodes", graph.features[distinct]),
            "members": places.reshape(members.shape),
            "mask": mask,
            "roles": roles[members],
            "hops": np.pad(contexts.hops[targets], ((0, 0), (1, 0))).astype(np.int64),
        }
        if self.config.model.residual == "raw":
            arrays.update(bags("residual", graph.features[targets]))
        elif self.config.model.residual == "graph_raw":
            arrays.update(bags("residual", graph.smoothing[targets] @ graph.features))
        return arrays

    def encode(self, inputs: Nodes) -> NodeExamples:
        return NodeExamples(inputs, partial(self._arrays, inputs.graph, self.role_numbers(inputs.graph)))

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

    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        inputs = [self.projection, self.role_embedding, self.rank_embedding, self.hop_embedding, self.norm]
        groups: list[list[nn.Module | None]] = [[layer] for layer in self.layers]
        groups = [[*inputs, self.state_residual], *groups, [self.head, self.logit_residual]]
        return [[parameter for module in group if module for parameter in module.parameters()] for group in groups]
