"""A text model as a folder that transformers and sentence-transformers load, from their stock modules alone."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForSequenceClassification, BertForSequenceClassification, PreTrainedTokenizerFast

from cls_core.config.schema import PATH_KEYS
from cls_core.config.yaml_text import yaml_bytes
from cls_core.data.texts import HTML_REMARK, Texts
from cls_core.exports.onnx_export import Exportable, check_texts
from cls_core.runtime.errors import InputError, WorkFailed
from cls_core.runtime.files import json_bytes
from cls_core.tasks.heads import KERNEL_SHARPNESS, Head
from cls_core.tasks.saved_model import read_metrics
from cls_core.tasks.text.backbone import quietly

# A module of sentence-transformers: its class, its config and its weights.
Module = tuple[str, dict[str, Any], dict[str, Tensor]]
_TOLERANCE = 5e-3
_WITH_PIPELINE = '`pipeline("text-classification", FOLDER)` works too.'
_WITHOUT_PIPELINE = (
    "The head is among the sentence-transformers modules, so transformers' own classifiers refuse this folder. "
    "`AutoModel` loads the encoder, and reports one unused weight, which is there to stop them."
)


def _dense(weight: Tensor, bias: Tensor, activation: str = "Identity", **routing: str) -> Module:
    config = {"in_features": weight.shape[1], "out_features": weight.shape[0], "bias": True, **routing}
    return (
        "Dense",
        {**config, "activation_function": f"torch.nn.{activation}"},
        {"linear.weight": weight, "linear.bias": bias},
    )


def _pooling_modules(model: Exportable) -> Iterator[Module]:
    network, mode = model.network, model.network.backbone.pooling(model.config.model)
    size, depth = network.backbone.architecture.hidden_size, network.encoder.config.num_hidden_layers
    for part, layer in enumerate(network.pooled_layers):
        if part:
            # The pooling module puts whatever has this name in front of its own result, which concatenates layers.
            yield _dense(torch.eye(part * size), torch.zeros(part * size), module_output_name="cls_token_embeddings")
        if network.pooled_layers != [depth - 1]:
            config = {"word_embedding_dimension": size, "layer_start": 1, "num_hidden_layers": depth}
            yield "WeightedLayerPooling", config, {"layer_weights": torch.eye(depth)[layer]}
        modes = {
            "cls_token": part > 0 or mode in ("cls", "pooler"),
            "mean_tokens": mode == "mean",
            "max_tokens": mode == "max",
        }
        yield "Pooling", {"word_embedding_dimension": size, **{f"pooling_mode_{k}": on for k, on in modes.items()}}, {}
    if mode == "pooler":
        yield _dense(network.pooling.get_parameter("dense.weight"), network.pooling.get_parameter("dense.bias"), "Tanh")
    layers = list(network.projection)
    for linear, activation in zip(layers[::2], layers[1::2], strict=True):
        weight = linear.get_parameter("weight")
        yield _dense(weight, linear.state_dict().get("bias", torch.zeros(len(weight))), type(activation).__name__)


def _last_layer(model: Exportable) -> tuple[Tensor, Tensor]:
    """With the temperature and the offsets, or a regression's scale, folded in."""
    head = model.network.head
    # A kernel head's input here is ELU(x), which for x up to 0 is exp(x) - 1.
    offset = -head.centre if isinstance(head, Head) else torch.ones(head.weight.shape[1])
    bias = (head.bias + head.weight.double() @ offset.double()).float()
    factor, shift = model.description.problem.output_scale(model.description.calibration)
    return factor * head.weight, factor * bias + shift + torch.tensor(model.description.calibration.offsets or 0.0)


def _head_modules(model: Exportable) -> Iterator[Module]:
    head = model.network.head
    if not isinstance(head, Head):
        yield _dense(head.scale.diag(), -head.centre * head.scale)
        yield "Normalize", {}, {}
        yield _dense(KERNEL_SHARPNESS * head.anchors, torch.full((len(head.anchors),), -KERNEL_SHARPNESS), "ELU")
    yield _dense(*_last_layer(model))


def _has_stock_form(model: Exportable) -> bool:
    settings, network = model.config.model, model.network
    is_plain = settings.pooling == "pooler" and settings.head == "linear" and len(network.pooled_layers) == 1
    return is_plain and network.encoder.config.model_type == "bert"


def _stock_head_name(config: Any) -> str:
    """Of the last weight matrix in transformers' own classifier for this family."""
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config)
    return [name for name, weight in classifier.named_parameters() if weight.ndim == 2][-1]


def _save_encoder(model: Exportable, out: Path) -> None:
    network, problem = model.network, model.description.problem
    encoder, config = network.encoder, network.encoder.config
    config.id2label = dict(enumerate(map(str, problem.names or ["value"])))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = f"{problem.kind}_classification" if problem.names else problem.kind
    config.output_hidden_states = len(network.pooled_layers) > 1
    if _has_stock_form(model):
        whole = BertForSequenceClassification(config)
        pooler = {f"pooler.{name}": weight for name, weight in network.pooling.state_dict().items()}
        whole.bert.load_state_dict({**encoder.state_dict(), **pooler})
        whole.classifier.load_state_dict(dict(zip(("weight", "bias"), _last_layer(model), strict=True)))
        encoder = whole
    # Without a head of its own, transformers' classifier would draw a random one and answer with our labels.
    # A weight that fits no head makes it fail instead.
    blocker = {} if _has_stock_form(model) else {_stock_head_name(config): torch.zeros(1)}
    encoder.save_pretrained(out, state_dict={**encoder.state_dict(), **blocker})
    if blocker:
        # Or a pipeline would fall back on the class that is named there.
        config.architectures = None
        config.save_pretrained(out)

    tokenizer, length = model.tokenizer(), model.cutter.room + model.template.overhead
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # The generic class, since a family's own would build its special tokens anew and lose the prefix.
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=length,
        model_input_names=model.input_names,
        truncation_side="left" if model.cutter.truncation == "tail" else "right",
        **network.backbone.tokenizer.special_tokens_map,
    ).save_pretrained(out)
    # transformers 5 writes its own name for that class, which version 4 does not know.
    stated = json.loads((path := out / "tokenizer_config.json").read_bytes())
    path.write_bytes(json_bytes({**stated, "tokenizer_class": "PreTrainedTokenizerFast"}))
    settings: dict[str, Any] = {"max_seq_length": length, "do_lower_case": False}
    if "add_pooling_layer" in inspect.signature(type(encoder).__init__).parameters:
        # Or each load would warn that the pooler, which nothing uses, has no weights.
        settings["model_args"] = {"add_pooling_layer": False}
    (out / "sentence_bert_config.json").write_bytes(json_bytes(settings))


def _model_card(model: Exportable) -> str:
    """Labels and settings stand in indented blocks, where nothing in them is read as markup."""

    def block(text: str) -> str:
        return "\n".join(f"    {line}" for line in text.splitlines())

    problem, metrics = model.description.problem, read_metrics(model.folder)
    settings = {k: v for k, v in model.description.config.effective().items() if k not in PATH_KEYS}
    settings = {"model.name": Path(model.config.model.name).name, **settings}
    scores: dict[str, Any] = {
        split: {k: round(v, 4) for k, v in metrics[split].items()} for split in ("dev", "test") if split in metrics
    }
    threshold = f" Predict those from {model.description.calibration.threshold}." if problem.takes_several else ""
    chances = f"Their {'sigmoid' if problem.takes_several else 'softmax'} gives calibrated probabilities.{threshold}"
    if offsets := model.description.calibration.offsets:
        chances += (
            " They include the offsets below, which decide the labels. For the probabilities, subtract those first."
        )
    sections = {
        "Use": block('SentenceTransformer(FOLDER).encode(["a text"])')
        + (f"\n\nThis gives the logits, in the order of the labels below. {chances}" if problem.names else "")
        + f"\n\n{_WITH_PIPELINE if _has_stock_form(model) else _WITHOUT_PIPELINE}",
        **({"Input": HTML_REMARK} if model.description.columns.html else {}),
        "Labels": block("\n".join(json.dumps(name, ensure_ascii=False) for name in problem.names) or "A number"),
        **({"Offsets": block(json.dumps(offsets))} if offsets else {}),
        "Rows": block(yaml_bytes(metrics.get("rows", {"rows": "not recorded"})).decode()),
        "Scores": block(yaml_bytes(scores).decode()),
        "Config": block(yaml_bytes(settings).decode()),
    }
    tag = "text-classification" if _has_stock_form(model) else "feature-extraction"
    front = f"---\nlibrary_name: sentence-transformers\npipeline_tag: {tag}\n---\n"
    title = f"# A {problem.kind.replace('_', '-')} text model, trained with clstune"
    return "\n\n".join([front + title, *(f"## {name}\n\n{text}" for name, text in sections.items())]) + "\n"


def _verify(model: Exportable, out: Path, texts: Texts) -> None:
    from sentence_transformers import SentenceTransformer

    rows: list[Any] = [list(row) if len(row) > 1 else row[0] for row in zip(*texts.columns, strict=True)]
    factor, shift = model.description.problem.output_scale(model.description.calibration)
    logits = (np.asarray(SentenceTransformer(str(out), device="cpu").encode(rows), dtype=float) - shift) / factor
    error = model.error(model.description.problem.scores(logits, model.description.calibration), texts)
    if not error <= _TOLERANCE:
        raise WorkFailed(f"The export of {model.folder} is off by {error:.2g}, so it was not kept.")


def write_hf(model: Exportable, out: Path) -> None:
    folder, settings, network = model.folder, model.config.model, model.network
    is_first_token = network.backbone.pooling(settings) in ("cls", "pooler")
    lacking = {
        "columns beside the text (data.attributes)": network.layout.attributes > 0,
        "attention pooling": settings.pooling == "attention",
        f"{model.cutter.truncation} truncation": model.cutter.truncation not in ("head", "tail"),
        "the first token of several layers": is_first_token and len(network.pooled_layers) > 1,
        "inner layers of this encoder": len(network.pooled_layers) > 1 and hasattr(network.encoder, "final_norm"),
    }
    if what := next((name for name, is_used in lacking.items() if is_used), None):
        raise InputError(f"{folder} uses {what}, which sentence-transformers has no module for. Export it with --onnx.")
    with quietly(), torch.no_grad(), torch.random.fork_rng([]):
        _save_encoder(model, out)
        listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
        for index, (kind, config, weights) in enumerate([*_pooling_modules(model), *_head_modules(model)], start=1):
            (path := out / f"{index}_{kind}").mkdir()
            (path / "config.json").write_bytes(json_bytes(config))
            if weights:
                save_file(
                    {name: weight.detach().contiguous() for name, weight in weights.items()}, path / "model.safetensors"
                )
            listed.append(
                {"idx": index, "name": str(index), "path": path.name, "type": f"sentence_transformers.models.{kind}"}
            )
        (out / "modules.json").write_bytes(json_bytes(listed))
        (out / "README.md").write_text(_model_card(model), encoding="utf-8")
        _verify(model, out, check_texts(model))
