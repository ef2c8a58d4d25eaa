"""A text model as one ONNX graph, from the tokenizer's output to calibrated scores; and what all exports share."""

import logging
import shutil
import warnings
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, processors
from torch import Tensor, nn

from cls_core.config.migrations import FORMAT_VERSION
from cls_core.config.schema import TextConfig
from cls_core.data.texts import HTML_REMARK, Texts
from cls_core.exports.onnx_running import (
    DESCRIPTION,
    ENCODING_FIELDS,
    GRAPH,
    TOKENIZER,
    Session,
    as_feed,
    encode,
)
from cls_core.models.folder import load_network
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.errors import InputError, WorkFailed, first_line
from cls_core.runtime.files import json_bytes
from cls_core.scoring.acceptance import Recalls, Rule
from cls_core.scoring.kinds import problem_to_json
from cls_core.tasks.saved_model import ACCEPTANCE, read_acceptance, read_description
from cls_core.tasks.text.model import TextNetwork, make_cutter, make_template

_TOLERANCE = 1e-3


def _with_prefix(network: TextNetwork) -> processors.PostProcessor:
    """Adds the prefix with the special tokens, so that whoever runs the export need not know of it."""
    layouts, specials = [], []
    for columns in (1, 2):
        template, pieces = make_template(network.config, network.backbone, columns), []
        for gap, (ids, types) in enumerate(zip(template.specials, template.special_types, strict=True)):
            for token, kind in zip(ids.tolist(), types.tolist(), strict=True):
                specials.append((f"special{token}", token))
                pieces.append(f"special{token}:{kind}")
            pieces += [f"${'AB'[gap]}:{template.text_types[gap]}"] if gap < columns else []
        layouts.append(" ".join(pieces))
    return processors.TemplateProcessing(layouts[0], layouts[1], special_tokens=list(dict.fromkeys(specials)))


class Exportable:
    """A text model on the encoder's stock forward pass, with the predictor that an export has to agree with."""

    def __init__(self, folder: Path, min_precision: float | None = None, min_recall: Recalls | None = None) -> None:
        description = read_description(folder)
        self.folder, self.min_precision, self.rule = folder, min_precision, Rule(description.calibration)
        if min_precision is not None or min_recall:
            self.rule = read_acceptance(folder).rule(
                description.problem, description.calibration, min_precision, min_recall
            )
        # A least recall is no more than other offsets, which every export holds.
        self.description = replace(description, calibration=self.rule.calibration)
        config = self.description.exact_config
        if not isinstance(config, TextConfig):
            raise InputError(f"{folder} holds a {config.task} model, and only text models export. Use clstune predict.")
        network = load_network(folder, self.description, {"train.fast": False}).eval()
        assert isinstance(network, TextNetwork)
        self.config, self.network, self.columns = config, network, 1 + self.description.columns.is_pair
        self.template = make_template(config, network.backbone, self.columns)
        self.cutter = make_cutter(config, network.backbone, self.template)
        self.input_names = list(ENCODING_FIELDS)[: 3 if self.columns == 2 and network.backbone.has_segments else 2]

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.folder, device="cpu", precision="fp32")

    def tokenizer(self) -> Tokenizer:
        source, cutter = self.network.backbone.tokenizer, self.cutter
        tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
        tokenizer.enable_padding(pad_id=source.pad_token_id, pad_token=source.pad_token)
        tokenizer.no_truncation()
        if self.network.backbone.prefix(self.config.model):
            tokenizer.post_processor = _with_prefix(self.network)
        if cutter.truncation in ("head", "tail"):
            direction = "right" if cutter.truncation == "head" else "left"
            tokenizer.enable_truncation(cutter.room + self.template.overhead, direction=direction)
        return tokenizer

    def error(self, scores: np.ndarray, texts: Texts) -> float:
        """The largest difference to `predict`. A regression's counts in standard deviations of its targets."""
        problem = self.description.problem
        wanted = problem.shifted(self.predictor.scores(texts), self.description.calibration.offsets)
        return float(np.abs(scores - wanted).max() / problem.score_unit)


def _sample(model: Exportable, lengths: list[int]) -> Texts:
    words, width = ["one", "of", "the", "2", "new", "cards", "is", "not"], model.network.layout.attributes
    texts = [" ".join(words[index**2 % 7] for index in range(length)) for length in lengths]
    attributes = np.random.default_rng(0).random((len(texts), width), np.float32) if width else None
    return Texts((texts, texts[::-1])[: model.columns], {}, attributes)


def check_texts(model: Exportable) -> Texts:
    """Short, of middling length, and too long."""
    return _sample(model, [1, model.cutter.room // 2, model.cutter.room + 3])


class _PaddedClassifier(nn.Module):
    """A tokenizer can keep a text's start or its end. The other two ways of cutting are part of the graph."""

    def __init__(self, model: Exportable) -> None:
        super().__init__()
        self.network, self.description, self.limits = model.network, model.description, model.rule.limits
        self.template, self.cutter = model.template, model.cutter

    def _sources(self, lengths: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """For [text, segment, position]: the input position that it reads; and each segment's length."""
        room, overhead, lead = self.cutter.room, self.template.overhead, len(self.template.specials[0])
        steps, tokens = torch.arange(torch.sym_min(width, room + overhead)), (lengths - overhead)[:, None, None]
        if self.cutter.truncation == "head_tail":
            cut = (tokens - room).clamp(min=0)
            return steps + (steps >= lead + room // 4) * cut, tokens - cut + overhead
        chunks = torch.arange(torch.sym_min((width + room - 1) // room, self.cutter.max_chunks))[:, None]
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

    def forward(self, input_ids: Tensor, attention_mask: Tensor, further: Tensor | None = None) -> Any:
        """`further` holds the attributes, or the token types of pairs. No model has both."""
        types, attributes = (None, further) if self.network.layout.attributes else (further, None)
        problem, calibration = self.description.problem, self.description.calibration
        features = self.network.projection(self._features(input_ids, attention_mask, types))
        features = self.network.with_attributes(features, attributes)
        scores = problem.scores(self.network.head(features), calibration)
        # With the offsets in it, so that whoever takes the highest score gets the label that `predict` gives.
        shifted = problem.shifted(scores, calibration.offsets)
        if self.limits is None:
            return shifted
        certainty = problem.certainty(scores, calibration)
        return shifted, self.limits.accepts(certainty, self.network.head.familiarity(features))


def _verify(model: Exportable, path: Path) -> None:
    """Tracing can fix a shape or a branch without a word, so the graph is tried on other shapes."""
    session, texts = Session(path), check_texts(model)
    for part in (texts, texts.take([0])):
        if not (error := model.error(session.run(part, batch_tokens=10**9)[0], part)) <= _TOLERANCE:
            raise WorkFailed(f"The ONNX graph of {model.folder} is off by {error:.2g}, so it was not kept.")


def write_onnx(model: Exportable, out: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    description, truncation = model.description, model.cutter.truncation
    if model.columns == 2 and truncation not in ("head", "tail"):
        raise InputError(f"{model.folder} cuts pairs by {truncation}, which does not export. Train with head or tail.")
    texts, limits = _sample(model, [3, 2 * model.cutter.room + 2]), model.rule.limits
    example = as_feed(encode(model.tokenizer(), texts), model.input_names, texts)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _PaddedClassifier(model).eval(),
                tuple(map(torch.from_numpy, example.values())),
                input_names=list(example),
                output_names=["scores", *(["accepted"] if limits else [])],
                dynamic_shapes=[
                    {0: "texts"} if name == "attributes" else {0: "texts", 1: "tokens"} for name in example
                ],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise WorkFailed(f"torch cannot export {model.config.model.name} ({cause}).") from None
    assert program is not None
    # The exporter notes each operator's stack trace, with this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.save(out / GRAPH)
    model.tokenizer().save(str(out / TOKENIZER))
    _verify(model, out / GRAPH)
    labels = {"problem": description.problem.kind, "labels": description.problem.names}
    offsets = {"offsets": description.calibration.offsets} if description.calibration.offsets else {}
    threshold = {"threshold": description.calibration.threshold} if description.problem.takes_several else {}
    html = {"input": HTML_REMARK} if description.columns.html else {}
    (out / "labels.json").write_bytes(json_bytes({**labels, **threshold, **offsets, **html}))
    for_predict = {
        "format_version": FORMAT_VERSION,
        "labels": problem_to_json(description.problem),
        "columns": asdict(description.columns),
        "calibration": asdict(description.calibration),
        "sheet": model.config.data.sheet,
        "min_precision": model.min_precision,
        "certainty": limits and limits.certainty,
        "recalls": list(model.rule.recalls.items()),
    }
    if (model.folder / ACCEPTANCE).is_file():
        shutil.copyfile(model.folder / ACCEPTANCE, out / ACCEPTANCE)
    (out / DESCRIPTION).write_bytes(json_bytes(for_predict))
