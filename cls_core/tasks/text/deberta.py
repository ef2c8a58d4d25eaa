"""DeBERTa-v3's layers on packed rows. Its attention depends on distances alone, which packing leaves as they are."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deberta_v2.modeling_deberta_v2 import DisentangledSelfAttention


class _NearAttention(DisentangledSelfAttention):
    """Takes the middle of the table of distances. The stock module projects all 512 rows, however short the texts."""

    def disentangled_attention_bias(
        self, queries: Tensor, keys: Tensor, distances: Tensor, table: Tensor, scale: int
    ) -> Tensor:
        # On a copy, since another thread may be running this layer on rows of another width.
        near = copy.copy(self)
        near.pos_ebd_size = len(table) // 2
        return DisentangledSelfAttention.disentangled_attention_bias(near, queries, keys, distances, table, scale)


def use_near_attention(encoder: Any) -> None:
    for layer in encoder.encoder.layer:
        layer.attention.self.__class__ = _NearAttention


def run_deberta_layers(encoder: Any, layers: Sequence[nn.Module], states: Tensor, together: Tensor) -> Iterator[Tensor]:
    distances, table = encoder.encoder.get_rel_pos(torch.empty(states.shape[1], 0)), encoder.encoder.get_rel_embedding()
    middle = len(table) // 2
    span = min(middle, int(distances.abs().max()) + 1)
    options = {"relative_pos": distances.to(states.device), "rel_embeddings": table[middle - span : middle + span]}
    for layer in layers:
        yield (states := layer(states, together, **options)[0])
