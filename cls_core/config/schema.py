"""The run config: everything that decides one training. Imports no torch."""

from __future__ import annotations

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

CONFIG_FORMAT_VERSION = 1
DATA_PATH_KEYS = ("data.path", "data.train", "data.dev", "data.test")

Problem = Literal["single_label", "multi_label", "regression"]
Metric = Literal["accuracy", "macro_f1", "micro_f1", "kappa", "mcc", "loss", "pearson", "spearman", "mse"]
Column = str | int
# A key has an effect only while each of these other keys has one of the listed values.
Conditions = Mapping[str, Mapping[str, tuple[Any, ...]]]


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number, not true or false")
    return value


def _known_encoding(name: str) -> str:
    try:
        codecs.lookup(name)
    except LookupError:
        raise ValueError("give an encoding such as utf-8, gb18030 or cp1252") from None
    return name


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
DropRate = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_boolean)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Data(Section):
    path: str | None = None
    """One file (split for you), a folder of splits, or `hf://OWNER/NAME[:CONFIG]`. For graphs, a folder."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The files' encoding. Left out, it is detected among UTF-8, UTF-16, GB18030 and Windows-1252."""
    problem: Problem | None = None
    """Left out: lists of labels mean `multi_label`, and many different fractions mean `regression`."""
    dev_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Share of train held out when there is no dev split. Left out: 20% of small data, 10% from 5,000
    rows, and at most 10,000 rows."""
    fold_dev: bool = False
    """Train on train and dev together and keep the last weights. `tune.retrain --fold-dev` sets it."""


class TextData(Data):
    train: str | None = None
    """The training file, in place of or overriding `path`."""
    dev: str | None = None
    """The file that picks the best evaluation and the best trial."""
    test: str | None = None
    """The file scored once, for the final model."""
    text: Annotated[tuple[Column, ...] | None, BeforeValidator(_as_list)] = Field(
        default=None, min_length=1, max_length=2
    )
    """The text column, or two for pairs: names, or positions from 0. Left out, it is found."""
    label: Column | None = None
    """The label column: a name, or a position from 0. Left out, it is found."""
    header: bool | None = None
    """Whether CSV, TSV and xlsx files have a header row. Left out, it is detected."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """What divides the labels in a multi-label cell. Left out: a bar, a semicolon or a comma."""
    max_len: Annotated[int, Field(ge=8)] = 128
    """Tokens per text (or per chunk), special tokens included. Lowered to the encoder's own limit."""
    truncation: Literal["head", "tail", "head_tail", "chunks"] = "head"
    """What a longer text keeps: its start, its end, a quarter of the start plus the end, or chunks."""
    max_chunks: Count = 8
    """Chunks encoded per text; the rest of the text is cut."""


class GraphData(Data):
    neighbours: Annotated[int, Field(ge=1, le=128)] = 7
    """How many of its most intimate nodes join a node's sequence (k)."""
    wl_rounds: Annotated[int, Field(ge=0, le=16)] = 1
    """Weisfeiler-Lehman rounds behind the role embedding. 1 tells nodes apart by degree; 0 not at all."""


class Model(Section):
    head_init: Literal["probe", "random"] = "probe"
    """`probe` fits the head on frozen features before fine-tuning."""


class TextModel(Model):
    name: Annotated[str, Field(min_length=1)] = "sentence-transformers/all-MiniLM-L6-v2"
    """A Hugging Face model name, or a folder written by `save_pretrained`."""
    pooling: Literal["cls", "pooler", "mean", "max", "attention"] = "mean"
    """How token states become one vector. `pooler` is dense + tanh on the first token."""
    pool_layers: Annotated[tuple[int, ...], BeforeValidator(_as_list)] = Field(default=(-1,), min_length=1)
    """The layers pooled and concatenated: -1 is the last, 0 the first. Layers above them are dropped."""
    chunk_pooling: Literal["mean", "max", "attention"] = "mean"
    """How a text's chunks are combined."""
    dropout: DropRate = 0.1
    """Dropout before the head."""
    encoder_dropout: DropRate | None = None
    """Every dropout inside the encoder. Left out, the checkpoint's own rates, and 0 for regression."""
    layers: Annotated[tuple[Whole, ...], Field(min_length=1)] | None = None
    """The pretrained layers to keep, from 0, such as `[5, 7, 9, 11]`. A number N means the first N."""
    pretrained: bool = True
    """`false` trains the same architecture from random weights, as deep as `layers` is long."""
    heads: Count | None = None
    """Attention heads; must divide the hidden size. Left out, the checkpoint's number."""

    @field_validator("layers", mode="before")
    @classmethod
    def _expand_depth(cls, value: Any) -> Any:
        if isinstance(value, int) and not isinstance(value, bool):
            if not 1 <= value <= 256:
                raise ValueError("give a depth from 1 to 256, or a list of layers")
            return tuple(range(value))
        return value

    @field_validator("layers", "pool_layers")
    @classmethod
    def _no_repeats(cls, layers: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if layers and len(set(layers)) < len(layers):
            raise ValueError("name each layer once")
        return layers


class GraphModel(Model):
    head_init: Literal["probe", "random"] = "random"
    """`probe` fits the head on the untrained encoder's features first."""
    hidden_size: Count = 32
    """Width of the token states."""
    feed_forward_size: Count = 32
    """Width of each layer's feed-forward block."""
    layers: Count = 2
    """Number of BERT layers."""
    heads: Count = 2
    """Attention heads; must divide `hidden_size`."""
    dropout: DropRate = 0.5
    """Dropout on the embeddings and inside the layers."""
    attention_dropout: DropRate = 0.3
    """Dropout on the attention weights."""
    residual: Literal["none", "raw", "graph_raw"] = "graph_raw"
    """Adds maps of the node's features (`raw`), or of its neighbourhood's, to each layer and the logits."""


class Train(Section):
    lr: NonNegative = 5e-5
    """Peak learning rate of the encoder's top layer."""
    head_lr: NonNegative | None = 1e-3
    """Peak learning rate of the head and of fresh pooling weights. `null`: the same as `lr`."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer below the top, and then the embeddings, gets this factor of the rate above it."""
    weight_decay: NonNegative = 0.01
    """Applied to matrices; never to biases and norms."""
    warmup: Share = 0.1
    """Share of the steps over which the rates rise from zero."""
    epochs: Count = 5
    """Passes over the training data."""
    max_steps: Count | None = None
    """Optimizer steps, in place of `epochs`."""
    stop_step: Count | None = None
    """End after this step without shortening the schedule. Recorded when a time budget cuts a trial."""
    batch_size: Count | None = 32
    """Examples per forward pass. `null`: the whole training set."""
    grad_accum: Count = 1
    """Batches per optimizer step."""
    max_grad_norm: Positive | None = 1.0
    """Gradient clipping. `null`: none."""
    evals_per_epoch: Count = 1
    """Dev evaluations per epoch; there is always one after the last step."""
    metric: Metric | None = None
    """The dev metric that picks the weights and the trial. Left out: `accuracy`, `micro_f1` for
    multi-label, `pearson` for regression."""
    patience: Count | None = 3
    """Stop after this many evaluations without a better score. `null`: never."""
    class_weights: Literal["none", "balanced"] = "none"
    """`balanced` weighs each class by its inverse frequency (multi-label: each label's positives)."""
    optimizer: Literal["adamw", "adam"] = "adamw"
    """`adam` adds the weight decay to the gradient (L2); `adamw` keeps it apart."""
    schedule: Literal["linear", "constant"] = "linear"
    """The rate after warm-up: falling to zero, or level."""
    temperature: Positive | None = None
    """Divides the logits for predicted probabilities. Left out, it is fitted on dev."""
    threshold: Share | None = None
    """The probability from which a multi-label label is predicted. Left out, it is chosen on dev."""
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """Decides initialisation, order and dropout, but not the dev split."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto`: bf16 where it is native, fp16 on older GPUs, else fp32. Saved configs record the choice."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """CPU threads. Left out: all cores, or a trial's share. Saved configs record the number."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`auto` (CUDA if present, else the CPU), `cpu`, `cuda`, `cuda:N` or `mps`."""
    fast: bool = True
    """`false` turns off packed batches, the cheaper dropout and the compact embedding table."""


class Adversarial(Section):
    method: Literal["none", "fgm", "pgd"] = "none"
    """Attacks the word-embedding table, or a graph model's feature projection."""
    epsilon: Positive = 1.0
    """L2 size of the move (FGM), or radius of the ball (PGD), over the whole table."""
    alpha: Positive = 0.3
    """L2 size of each PGD move."""
    steps: Count = 3
    """Number of PGD moves."""
    prob: Share = 1.0
    """Chance that a step is attacked."""


class RunConfig(Section):
    """What the tasks have in common. Build one with `cls_core.config_file.parse_config`."""

    task: str
    data: Data
    model: Model
    train: Train = Train()
    adversarial: Adversarial = Adversarial()

    conditions: ClassVar[Conditions] = {
        "adversarial.epsilon": {"adversarial.method": ("fgm", "pgd")},
        "adversarial.prob": {"adversarial.method": ("fgm", "pgd")},
        "adversarial.alpha": {"adversarial.method": ("pgd",)},
        "adversarial.steps": {"adversarial.method": ("pgd",)},
        "train.epochs": {"train.max_steps": (None,)},
    }
    # Defaults that differ from the shared sections' own.
    task_defaults: ClassVar[Mapping[str, Any]] = {}
    # Keys that decide which rows are read.
    reading_keys: ClassVar[tuple[str, ...]] = (
        "data.path",
        "data.encoding",
        "data.dev_fraction",
        "data.fold_dev",
        "data.problem",
    )
    # Keys that decide the network's shape and input, and so its inference cost.
    shape_keys: ClassVar[tuple[str, ...]] = ()

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key, as JSON values."""
        dump = self.model_dump(mode="json")
        settings = {"task": dump.pop("task")}
        for section, values in dump.items():
            settings.update({f"{section}.{name}": value for name, value in values.items()})
        return settings

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A validated copy with some dotted keys changed."""
        return self.model_validate(nest({**self.flat(), **changes}))

    def effective(self) -> dict[str, Any]:
        """The settings that can influence this run."""
        settings = self.flat()
        return {
            key: value
            for key, value in settings.items()
            if all(settings[other] in allowed for other, allowed in self.conditions.get(key, {}).items())
        }

    def local_folders(self) -> dict[str, Path]:
        """Folders other than data that training reads, by the key that names them."""
        return {}


class TextConfig(RunConfig):
    task: Literal["text"] = "text"
    data: TextData = TextData()
    model: TextModel = TextModel()

    conditions: ClassVar[Conditions] = {
        **RunConfig.conditions,
        "model.chunk_pooling": {"data.truncation": ("chunks",)},
        "data.max_chunks": {"data.truncation": ("chunks",)},
        "model.head_init": {"model.pretrained": (True,)},
    }
    reading_keys = (
        *RunConfig.reading_keys,
        *("data.train", "data.dev", "data.test", "data.text", "data.label"),
        *("data.header", "data.label_separator"),
    )
    shape_keys = (
        *("model.name", "model.layers", "model.pool_layers", "model.heads", "model.pretrained"),
        *("model.pooling", "model.chunk_pooling", "data.max_len", "data.truncation", "data.max_chunks"),
    )

    def local_folders(self) -> dict[str, Path]:
        folder = Path(self.model.name)
        return {"model.name": folder} if folder.is_dir() else {}


class GraphConfig(RunConfig):
    task: Literal["graph"] = "graph"
    data: GraphData = GraphData()
    model: GraphModel = GraphModel()

    # The settings of Zhang et al. (2020) for Cora.
    task_defaults: ClassVar[Mapping[str, Any]] = {
        "train.lr": 0.01,
        "train.head_lr": None,
        "train.weight_decay": 5e-4,
        "train.optimizer": "adam",
        "train.schedule": "constant",
        "train.warmup": 0.0,
        "train.max_grad_norm": None,
        "train.batch_size": None,
        "train.epochs": 150,
        "train.patience": None,
        "train.precision": "fp32",
    }
    shape_keys = (
        *("data.neighbours", "model.hidden_size", "model.feed_forward_size"),
        *("model.layers", "model.heads", "model.residual"),
    )


CONFIG_CLASSES: dict[str, type[TextConfig] | type[GraphConfig]] = {"text": TextConfig, "graph": GraphConfig}


def nest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested mappings."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        target = nested
        for section in sections:
            if not isinstance(target.get(section), dict):
                target[section] = {}
            target = target[section]
        target[name] = value
    return nested
