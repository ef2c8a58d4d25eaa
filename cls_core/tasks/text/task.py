"""The text task, as training, prediction and search see it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.schema import TextConfig
from cls_core.data.dataset import Columns, Dataset, Inputs, Split
from cls_core.data.reading import read_labelled_texts, read_text_dataset, read_texts
from cls_core.data.texts import Texts, texts_from_values
from cls_core.runtime.errors import InputError, Problems
from cls_core.runtime.recent import Recent
from cls_core.scoring.problem import Labels
from cls_core.tasks.interface import Setup, Source, Task
from cls_core.tasks.text.backbone import Backbone, load_backbone, read_backbone
from cls_core.tasks.text.encoding import Template, Tokens, tokenize
from cls_core.tasks.text.model import ENCODER_FOLDER, TextClassifier, make_cutter

_MAX_UNKNOWN_SHARE = 0.2
_CHINESE = re.compile("[\u4e00-\u9fff]")


@dataclass(frozen=True)
class _Encoded:
    """The train and dev texts under one tokenizer. Test data has no say in anything here."""

    template: Template
    train: tuple[Tokens, ...]
    dev: tuple[Tokens, ...]

    @cached_property
    def token_counts(self) -> np.ndarray:
        return np.bincount(np.concatenate([column.ids for column in (*self.train, *self.dev)]))

    @cached_property
    def longest(self) -> int:
        return max(int(_lengths(split).max()) for split in (self.train, self.dev)) + self.template.overhead


_encodings: Recent[_Encoded] = Recent(8)


def _lengths(tokens: Sequence[Tokens]) -> np.ndarray:
    return np.sum([column.lengths for column in tokens], axis=0)


def _encoded(backbone: Backbone, dataset: Dataset) -> _Encoded:
    train, dev = dataset.train.inputs, dataset.dev.inputs
    assert isinstance(train, Texts) and isinstance(dev, Texts)
    tokenizer = backbone.tokenizer
    return _encodings.get(
        (backbone, train.fingerprint, dev.fingerprint),
        lambda: _Encoded(
            Template.of(tokenizer, len(train.columns)), tokenize(tokenizer, train), tokenize(tokenizer, dev)
        ),
    )


def _check_vocabulary(backbone: Backbone, dataset: Dataset) -> None:
    counts, unknown = _encoded(backbone, dataset).token_counts, backbone.tokenizer.unk_token_id
    share = counts[unknown] / counts.sum() if unknown is not None and unknown < len(counts) else 0.0
    if share > _MAX_UNKNOWN_SHARE:
        sample = "".join(dataset.train.inputs.describe(row)[:200] for row in range(min(200, len(dataset.train))))
        is_chinese = len(_CHINESE.findall(sample)) > len(sample) / 4
        fitting = "google-bert/bert-base-chinese" if is_chinese else "FacebookAI/xlm-roberta-base"
        raise InputError(
            f"model.name: the tokenizer of {backbone.name} knows too little of this data: {share:.0%} of the "
            f"tokens are unknown. Use a model for its language, such as --set model.name={fitting}"
        )


def _truncation_note(config: TextConfig, backbone: Backbone, encoded: _Encoded) -> str:
    cutter = make_cutter(config, backbone, encoded.template)
    share = np.mean(cutter.kept(encoded.train) < _lengths(encoded.train))
    setting = f"max_len {config.data.max_len}"
    if config.data.max_len > backbone.max_tokens:
        setting += f" (lowered to the encoder's limit of {backbone.max_tokens})"
    if config.data.truncation == "chunks":
        setting += f" in up to {config.data.max_chunks} chunks"
    return f"{setting} cuts {share:.1%} of the training texts under {Path(backbone.name).name}."


class TextTask(Task[TextConfig, TextClassifier]):
    def read_dataset(self, config: TextConfig) -> Dataset:
        return read_text_dataset(config.data)

    def prepare(self, dataset: Dataset, configs: Sequence[TextConfig]) -> Dataset:
        problems, notes = Problems(), {}
        for name in dict.fromkeys(config.model.name for config in configs):
            with problems.collect():
                backbone = load_backbone(name)
                ours = [config for config in configs if config.model.name == name]
                for config in ours:
                    with problems.collect():
                        backbone.kept_layers(config.model)
                        backbone.configure(config.model)
                    data = config.data
                    cut = (name, data.max_len, data.max_chunks if data.truncation == "chunks" else 0)
                    if cut not in notes:
                        notes[cut] = _truncation_note(config, backbone, _encoded(backbone, dataset))
                _check_vocabulary(backbone, dataset)
                # Downloads the weights once, here, and finds a broken checkpoint before any trial does.
                if pretrained := [config.model for config in ours if config.model.pretrained]:
                    backbone.build_encoder(max(pretrained, key=lambda model: model.layers is not None))
        problems.raise_if_any()
        return dataset.with_notes([notes[cut] for cut in sorted(notes)])

    def simplify(self, config: TextConfig, dataset: Dataset) -> TextConfig:
        backbone = load_backbone(config.model.name)
        layers, pooled = backbone.kept_layers(config.model)
        max_len = min(config.data.max_len, backbone.max_tokens)
        changes = {
            "model.layers": layers,
            "model.pool_layers": pooled,
            "model.heads": config.model.heads or backbone.architecture.num_attention_heads,
            "data.max_len": max_len,
        }
        if max_len >= _encoded(backbone, dataset).longest:
            changes.update({"data.max_len": backbone.max_tokens, "data.truncation": "head"})
        return config.replace(changes)

    def build(self, config: TextConfig, dataset: Dataset) -> Setup:
        backbone = load_backbone(config.model.name)
        encoded = _encoded(backbone, dataset)
        if dataset.labels.problem == "regression" and config.model.encoder_dropout is None:
            # Dropout shifts what the norms after it put out, and a regression reads that as a change of value.
            config = config.replace({"model.encoder_dropout": 0.0})
        network = TextClassifier(config, backbone, dataset.labels.outputs)
        # Coupled L2 moves unused rows through Adam's normalisation, which has no closed form.
        only_decay = config.train.optimizer == "adamw" or config.train.weight_decay == 0
        if network.packed and only_decay:
            used = [
                np.flatnonzero(encoded.token_counts),
                *encoded.template.specials,
                np.array([backbone.tokenizer.pad_token_id]),
            ]
            network.train_only_rows(np.unique(np.concatenate(used)).astype(np.int64))
        seeded = not config.model.pretrained or (config.model.pooling == "pooler" and not network.pooling_is_pretrained)
        settings = self.simplify(config, dataset).effective()
        key = (backbone, network.packed, str([settings.get(name) for name in config.shape_keys]))
        return Setup(network, network.examples(encoded.train), network.examples(encoded.dev), None if seeded else key)

    def restore(self, config: TextConfig, labels: Labels, folder: Path) -> TextClassifier:
        if not (folder / ENCODER_FOLDER).is_dir():
            raise InputError(f"{folder / ENCODER_FOLDER} is missing. Copy the whole model folder.")
        return TextClassifier(config, read_backbone(str(folder / ENCODER_FOLDER)), labels.outputs, empty=True)

    def read_inputs(self, network: TextClassifier, source: Source, block_rows: int) -> Iterator[Inputs]:
        return read_texts(source, block_rows)

    def read_labelled(self, network: TextClassifier, source: Source, labels: Labels) -> tuple[Split, list[str]]:
        return read_labelled_texts(source, labels)

    def as_inputs(self, network: TextClassifier, values: Any, columns: Columns) -> Inputs:
        return texts_from_values(values, len(columns.text))
