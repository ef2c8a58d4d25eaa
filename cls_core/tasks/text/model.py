"""The text classifier: an encoder, pooling over tokens and chunks, and a linear head."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cls_core.config.schema import TextConfig
from cls_core.data.texts import Texts
from cls_core.runtime.files import read_folder
from cls_core.tasks.interface import Batch, Head, Network
from cls_core.tasks.text.backbone import Backbone, layer_list
from cls_core.tasks.text.batching import TextExamples
from cls_core.tasks.text.encoding import Cutter, Template, Tokens, tokenize
from cls_core.tasks.text.fast_layers import UsedRowsEmbedding, block_masks, use_fast_layers
from cls_core.tasks.text.pooling import make_pooling

ENCODER_FOLDER = "encoder"


def make_cutter(config: TextConfig, backbone: Backbone, template: Template) -> Cutter:
    room = min(config.data.max_len, backbone.max_tokens) - template.overhead
    return Cutter(room, config.data.truncation, config.data.max_chunks)


def _gather(vectors: Tensor, index: Tensor) -> Tensor:
    return vectors.index_select(0, index.flatten()).unflatten(0, index.shape)


class TextClassifier(Network):
    def __init__(self, config: TextConfig, backbone: Backbone, outputs: int, *, empty: bool = False) -> None:
        super().__init__()
        settings = config.model
        self.config, self.backbone = config, backbone
        self.encoder, pretrained_pooler = backbone.build_encoder(settings, empty=empty)
        self.pooled_layers = backbone.kept_layers(settings)[1]
        self.packed = config.train.fast and backbone.is_verified
        if self.packed:
            use_fast_layers(self.encoder)

        hidden_size, layers = backbone.architecture.hidden_size, len(self.pooled_layers)
        self.pooling = make_pooling(settings.pooling, hidden_size, layers)
        self.pooling_is_pretrained = settings.pooling == "pooler" and pretrained_pooler is not None
        if pretrained_pooler is not None and self.pooling_is_pretrained:
            self.pooling.dense = pretrained_pooler
        chunked = config.data.truncation == "chunks"
        self.chunk_pooling = make_pooling(settings.chunk_pooling if chunked else "mean", hidden_size, layers)
        self.head = Head(hidden_size * layers, outputs, settings.dropout)

    def examples(self, tokens: tuple[Tokens, ...]) -> TextExamples:
        tokenizer = self.backbone.tokenizer
        template = Template.of(tokenizer, len(tokens))
        cutter = make_cutter(self.config, self.backbone, template)
        half_precision = self.config.train.precision in ("bf16", "fp16")
        return TextExamples(tokens, template, cutter, tokenizer.pad_token_id, self.packed, half_precision)

    def encode(self, inputs: Texts) -> TextExamples:
        return self.examples(tokenize(self.backbone.tokenizer, inputs))

    def token_states(self, token_types: Tensor | None, **inputs: Any) -> Tensor:
        """The pooled layers' outputs side by side, in fp32."""
        if token_types is not None and self.backbone.has_segments:
            inputs["token_type_ids"] = token_types
        top = self.encoder.config.num_hidden_layers - 1
        output = self.encoder(**inputs, output_hidden_states=self.pooled_layers != [top], return_dict=True)
        # A pre-norm encoder's layers are unscaled until its final norm.
        norm = getattr(self.encoder, "final_norm", lambda states: states)
        states = [
            output.last_hidden_state if layer == top else norm(output.hidden_states[layer + 1])
            for layer in self.pooled_layers
        ]
        return (torch.cat(states, dim=-1) if len(states) > 1 else states[0]).float()

    def features(self, batch: Batch) -> Tensor:
        owners = batch["owners"]
        inputs: dict[str, Any] = {"input_ids": batch["input_ids"]}
        if self.packed:
            inputs["attention_mask"] = block_masks(owners, self.encoder.config)
            inputs["position_ids"] = batch["positions"] + self.backbone.first_position
        else:
            inputs["attention_mask"] = (owners > 0).long()
        states = self.token_states(batch.get("token_types"), **inputs)
        with torch.autocast(owners.device.type, enabled=False):
            pooled = self.pooling(_gather(states.flatten(0, 1), batch["token_index"]), batch["token_mask"])
            if "chunk_index" in batch:
                pooled = self.chunk_pooling(_gather(pooled, batch["chunk_index"]), batch["chunk_mask"])
        return pooled

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.features(batch))

    def cast_for_inference(self, dtype: torch.dtype) -> None:
        for module in self.encoder.modules() if self.packed else []:
            if isinstance(module, nn.Linear):
                module.to(dtype)

    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        embeddings = list(self.encoder.embeddings.parameters())
        layers = [list(layer.parameters()) for layer in layer_list(self.encoder) or []] or [[]]
        placed = {id(parameter) for group in [embeddings, *layers] for parameter in group}
        layers[-1] += [parameter for parameter in self.encoder.parameters() if id(parameter) not in placed]
        head = [*self.head.parameters(), *self.chunk_pooling.parameters()]
        (layers[-1] if self.pooling_is_pretrained else head).extend(self.pooling.parameters())
        return [embeddings, *layers, head]

    def train_only_rows(self, used: np.ndarray) -> None:
        table = UsedRowsEmbedding(self.encoder.get_input_embeddings(), torch.from_numpy(used))
        self.encoder.set_input_embeddings(table)

    def attack_target(self, batch: Batch) -> tuple[nn.Parameter, Tensor]:
        table, ids = self.encoder.get_input_embeddings(), batch["vocabulary"]
        return table.weight, table.slots[ids] if isinstance(table, UsedRowsEmbedding) else ids

    def complete_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        tables = {f"{name}.weight": m for name, m in self.named_modules() if isinstance(m, UsedRowsEmbedding)}
        return {**weights, **{name: table.whole_table(weights[name]) for name, table in tables.items()}}

    def support_files(self) -> dict[str, bytes]:
        """The checkpoint's own architecture, from which restoring picks the same layers again."""
        with tempfile.TemporaryDirectory() as folder:
            self.backbone.architecture.save_pretrained(Path(folder) / ENCODER_FOLDER)
            self.backbone.tokenizer.save_pretrained(Path(folder) / ENCODER_FOLDER)
            return read_folder(Path(folder))
