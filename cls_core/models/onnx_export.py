"""A text model as one ONNX graph, from the tokenizer's output to calibrated scores."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, processors
from torch import Tensor, nn

from cls_core.config.schema import TextConfig
from cls_core.data.texts import Texts
from cls_core.models.folder import load_network
from cls_core.models.predictor import Predictor
from cls_core.runtime.errors import InputError, WorkFailed, first_line
from cls_core.runtime.files import json_bytes
from cls_core.tasks.saved_model import Description, read_description
from cls_core.tasks.text.model import TextClassifier, make_cutter, make_template

_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_TOLERANCE = 1e-3


class _PaddedClassifier(nn.Module):
    """A tokenizer can keep a text's start or its end. The other two ways of cutting are part of the graph."""

    def __init__(self, network: TextClassifier, description: Description) -> None:
        super().__init__()
        self.network, self.description = network, description
        self.template = make_template(network.config, network.backbone, 1 + description.columns.is_pair)
        self.cutter = make_cutter(network.config, network.backbone, self.template)

    def _sources(self, lengths: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """For [text, segment, position]: the input position that it reads; and each segment's length."""
        room, overhead, lead = self.cutter.room, self.template.overhead, len(self.template.specials[0])
        steps, tokens = torch.arange(width)[: room + overhead], (lengths - overhead)[:, None, None]
        if self.cutter.truncation == "head_tail":
            cut = (tokens - room).clamp(min=0)
            return steps + (steps >= lead + room // 4) * cut, tokens - cut + overhead
        chunks = (torch.arange(0, width, room) // room)[: self.cutter.max_chunks][:, None]
        count = ((tokens + room - 1) // room).clamp(1, self.cutter.max_chunks)
        kept = torch.minimum(tokens, count * room)
        size = kept // count + (chunks < kept % count)
        start = chunks * (kept // count) + torch.minimum(chunks, kept % count)
        shift = torch.where(steps < lead + size, start, tokens - size) * (steps >= lead)
        return steps + shift, (size + overhead) * (chunks < count)

    def _pooled(self, ids: Tensor, mask: Tensor, types: Tensor | None) -> Tensor:
        return self.network.pooling(torch.cat(self.network.padded_states(ids, mask, types), dim=-1), mask > 0)

    def _features(self, ids: Tensor, mask: Tensor, types: Tensor | None) -> Tensor:
        if self.cutter.truncation in ("head", "tail"):
            return self._pooled(ids, mask, types)
        lengths = mask.sum(dim=1)
        sources, sizes = self._sources(lengths, ids.shape[1])
        sources = torch.minimum(sources, lengths[:, None, None] - 1)
        segments = ids.gather(1, sources.flatten(1)).reshape(-1, sources.shape[2])
        # A chunk that a short text lacks keeps one token, since attention over nothing is not a number.
        filled = (torch.arange(sources.shape[2]) < sizes.clamp(min=1)).flatten(0, 1).long()
        pooled = self._pooled(segments, filled, None).reshape(*sources.shape[:2], -1)
        return self.network.chunk_pooling(pooled, sizes[:, :, 0] > 0)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        logits = self.network.head(self._features(input_ids, attention_mask, token_type_ids))
        return self.description.problem.scores(logits, self.description.calibration)


def _with_prefix(model: _PaddedClassifier) -> processors.PostProcessor:
    """Adds the prefix with the special tokens, so that whoever runs the export need not know of it."""
    network, layouts, specials = model.network, [], []
    for columns in (1, 2):
        template, pieces = make_template(network.config, network.backbone, columns), []
        for gap, (ids, types) in enumerate(zip(template.specials, template.special_types, strict=True)):
            for token, kind in zip(ids.tolist(), types.tolist(), strict=True):
                specials.append((f"special{token}", token))
                pieces.append(f"special{token}:{kind}")
            pieces += [f"${'AB'[gap]}:{template.text_types[gap]}"] if gap < columns else []
        layouts.append(" ".join(pieces))
    return processors.TemplateProcessing(layouts[0], layouts[1], special_tokens=list(dict.fromkeys(specials)))


def _tokenizer(model: _PaddedClassifier) -> Tokenizer:
    source, cutter = model.network.backbone.tokenizer, model.cutter
    tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
    tokenizer.enable_padding(pad_id=source.pad_token_id, pad_token=source.pad_token)
    tokenizer.no_truncation()
    if model.network.backbone.prefix(model.network.config.model):
        tokenizer.post_processor = _with_prefix(model)
    if cutter.truncation in ("head", "tail"):
        direction = "right" if cutter.truncation == "head" else "left"
        tokenizer.enable_truncation(cutter.room + model.template.overhead, direction=direction)
    return tokenizer


def _feed(tokenizer: Tokenizer, texts: Texts, names: list[str]) -> dict[str, np.ndarray]:
    rows: list[Any] = [row if len(row) > 1 else row[0] for row in zip(*texts.columns, strict=True)]
    encodings = tokenizer.encode_batch(rows)
    return {name: np.array([getattr(e, _ENCODING_FIELDS[name]) for e in encodings], np.int64) for name in names}


def _sample(lengths: list[int], columns: int) -> Texts:
    words = ["one", "of", "the", "2", "new", "cards", "is", "not"]
    texts = [" ".join(words[index**2 % 7] for index in range(length)) for length in lengths]
    return Texts((texts, texts[::-1])[:columns])


def _verify(folder: Path, out: Path, tokenizer: Tokenizer, texts: Texts, names: list[str]) -> None:
    """Tracing can fix a shape or a branch without a word, so the graph is tried on other shapes."""
    import onnxruntime

    session = onnxruntime.InferenceSession(str(out / "model.onnx"), providers=["CPUExecutionProvider"])
    predictor = Predictor(folder, device="cpu", precision="fp32")
    for part in (texts, texts.take([0])):
        (scores,) = session.run(None, _feed(tokenizer, part, names))
        # A regression's error counts in standard deviations of its targets.
        error = np.abs(scores - predictor.scores(part)).max() / getattr(predictor.problem, "scale", 1)
        if not error <= _TOLERANCE:
            raise WorkFailed(f"The ONNX graph of {folder} is off by {error:.2g}, so it was not kept.")


def write_onnx(folder: Path, out: Path) -> None:
    description = read_description(folder)
    config, columns = description.config, 1 + description.columns.is_pair
    if not isinstance(config, TextConfig):
        raise InputError(f"{folder} holds a {config.task} model, and only text models export. Use cls_core.predict.")
    if columns == 2 and config.data.truncation not in ("head", "tail"):
        raise InputError(f"{folder}: a pair model exports only with data.truncation head or tail. Retrain it so.")
    network = load_network(folder, description, {"train.fast": False})
    assert isinstance(network, TextClassifier)
    model = _PaddedClassifier(network, description).eval()
    tokenizer, room = _tokenizer(model), model.cutter.room
    names = list(_ENCODING_FIELDS)[: 3 if columns == 2 and network.backbone.has_segments else 2]
    example = _feed(tokenizer, _sample([3, 2 * room + 2], columns), names)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                tuple(map(torch.from_numpy, example.values())),
                input_names=names,
                output_names=["scores"],
                dynamic_shapes=[{0: "texts", 1: "tokens"}] * len(names),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise WorkFailed(f"torch cannot export {config.model.name} ({first_line(error.__cause__ or error)}).") from None
    assert program is not None
    program.save(out / "model.onnx")
    _verify(folder, out, tokenizer, _sample([1, room // 2, room + 3], columns), names)
    tokenizer.save(str(out / "tokenizer.json"))
    labels = {"problem": description.problem.kind, "labels": description.problem.names}
    threshold = {"threshold": description.calibration.threshold} if description.problem.takes_several else {}
    (out / "labels.json").write_bytes(json_bytes({**labels, **threshold}))
