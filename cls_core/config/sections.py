"""The sections of a run config. Each field carries its documentation, and marks that say what it affects."""

import codecs
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from cls_core.config import own_metric
from cls_core.config.fields import (
    Count,
    DropRate,
    Fraction,
    NonNegative,
    NotSearchable,
    Positive,
    Role,
    Section,
    Share,
    When,
    Whole,
    as_list,
)

ProblemKind = Literal["single_label", "multi_label", "regression"]
Metric = (
    Literal[
        "accuracy",
        "macro_f1",
        "micro_f1",
        "weighted_f1",
        "kappa",
        "mcc",
        "roc_auc",
        "average_precision",
        "loss",
        "pearson",
        "spearman",
        "mse",
    ]
    | Annotated[str, Field(pattern=own_metric.PATTERN)]
)
Column = str | int
NAMED_LAYERS = ("top", "thirds")
AUTO = "auto"

_SAME_SCORE = NotSearchable("trials must be scored on the same dev rows by the same metric")
_TEST_STAYS_OUT = NotSearchable("test data must not influence the search")
_HARDWARE = NotSearchable("search.resources decides it")
_BY_A_SEARCH = NotSearchable("a search writes it")
_ATTACKED = When("adversarial.method", ("fgm", "pgd"))
_PGD = When("adversarial.method", ("pgd",))
_BERT_LAYERS = When("model.encoder", ("average",), holds=False)
_CHUNKED = When("data.truncation", ("chunks",))
_SAMPLED = When("data.sample_rows", (None,), holds=False)
_STEPPED = When("train.freeze", ("all",), holds=False)


def _known_encoding(name: str | None) -> str | None:
    try:
        codecs.lookup(name or "utf-8")
    except LookupError:
        raise ValueError("give an encoding such as utf-8, gb18030 or cp1252") from None
    return name


class Data(Section):
    """Where the data is, and how it is split."""

    path: Annotated[str | None, Role.DATA_PATH, Role.ROWS, _SAME_SCORE] = None
    """One file (split for you), a folder of splits, or `hf://OWNER/NAME[:CONFIG]`. For graphs, a folder."""
    encoding: Annotated[str | None, AfterValidator(_known_encoding), Role.ROWS, _SAME_SCORE] = None
    """The files' encoding. Left out, it is detected."""
    problem: Annotated[ProblemKind | None, Role.ROWS, _SAME_SCORE] = None
    """Left out: lists of labels mean `multi_label`, and many different fractions mean `regression`."""
    dev_fraction: Annotated[Fraction | None, Role.ROWS, _SAME_SCORE] = None
    """Share of train held out when there is no dev split. Left out: 20% of small data, 10% from 5,000
    rows, and at most 10,000 rows."""
    sample_rows: Annotated[Annotated[Count, Field(ge=10)] | None, Role.ROWS, _SAME_SCORE] = None
    """Use only so many of the train rows. A search then runs its trials on them, and delivers on all rows."""
    sample_dev_rows: Annotated[Count | None, Role.ROWS, _SAME_SCORE, _SAMPLED] = None
    """How many of the dev rows go with them. Left out, a fifth as many."""
    fold_dev: Annotated[bool, _SAME_SCORE] = False
    """Train on train and dev together and keep the last weights. A refitted winner's config has it."""
    fold_dev_after: Annotated[Fraction | None, _SAME_SCORE, When("data.fold_dev", (True,))] = None
    """The share of the steps after which dev joins, once it has been scored and has calibrated the model. Left out,
    it is trained on from the start."""
    positive: Annotated[str | int | bool | None, _SAME_SCORE] = None
    """Of two classes, the one that `average_precision` is about. Left out, the rarer in train."""

    @property
    def sample_sizes(self) -> tuple[int | None, int | None]:
        return self.sample_rows, self.sample_dev_rows


class TextData(Data):
    """Which files and columns hold the texts, and how long texts are cut."""

    train: Annotated[str | Annotated[tuple[str, ...], Field(min_length=1)] | None, Role.DATA_PATH, Role.ROWS] = None
    """The training file, in place of or overriding `path`. A list of files is read as one, by their column names."""
    dev: Annotated[str | None, Role.DATA_PATH, Role.ROWS, _SAME_SCORE] = None
    """The file that picks the best evaluation and the best trial."""
    test: Annotated[str | None, Role.DATA_PATH, Role.ROWS, _TEST_STAYS_OUT] = None
    """The file scored once, for the final model."""
    unlabelled: Annotated[str | None, Role.DATA_PATH, Role.ROWS, NotSearchable("a search tries it by itself")] = None
    """A file of texts without labels. With train's rows that have no label, it is the pool."""
    test_fraction: Annotated[Fraction | None, Role.ROWS, _TEST_STAYS_OUT] = None
    """Share of the rows held out as test when there is no test file."""
    text: Annotated[Annotated[tuple[Column, ...], Field(min_length=1)] | None, BeforeValidator(as_list), Role.ROWS] = (
        None
    )
    """The text columns: names, or positions from 0. Two are a pair, and more are joined. Left out, they are found."""
    attributes: Annotated[tuple[Column, ...] | None, BeforeValidator(as_list), Role.ROWS] = None
    """Those of the text columns that hold categories or numbers, and count apart from the text. `[]`: none.
    Left out, they are found."""
    label: Annotated[Column | Annotated[tuple[Column, ...], Field(min_length=2)] | None, Role.ROWS, _SAME_SCORE] = None
    """The label column, or several: one for each label, for each annotator, or for each of a row's tags.
    Left out, it is found."""
    group: Annotated[Column | None, Role.ROWS, _SAME_SCORE] = None
    """A column, such as a customer id, whose equal values stay on one side of every split and fold."""
    time: Annotated[Column | None, Role.ROWS, _SAME_SCORE] = None
    """A column of dates. The dev and test rows that are held out are then the latest."""
    weight: Annotated[Column | None, Role.ROWS] = None
    """A column of row weights for training. Scores count every row once."""
    header: Annotated[bool | None, Role.ROWS, _SAME_SCORE] = None
    """Whether CSV, TSV and xlsx files have a header row. Left out, it is detected."""
    label_separator: Annotated[Annotated[str, Field(min_length=1)] | None, Role.ROWS, _SAME_SCORE] = None
    """What divides the labels in a multi-label cell. Left out, it is found."""
    no_label: Annotated[tuple[str | int, ...] | None, BeforeValidator(as_list), Role.ROWS, _SAME_SCORE] = None
    """Marks for a row without a label, such as `[-1]`; `[]` for none. Left out: a dash, `?`, `nan` and
    spreadsheet errors such as `#N/A`."""
    similar_labels: Annotated[Literal["refuse", "merge", "keep"], Role.ROWS, _SAME_SCORE] = "refuse"
    """What to do with a label that looks like a slip for another: in case, in spacing or by one letter."""
    blanks: Annotated[Literal["unlabelled", "negative"] | None, Role.ROWS, _SAME_SCORE] = None
    """What a blank means in multi-label data: that nobody has said, or that the labels do not apply. Left out: a few
    blank rows are negative, many are refused, and a blank among explicit 0s and 1s is unlabelled."""
    soft_labels: Annotated[bool, Role.ROWS, _SAME_SCORE] = True
    """Where a row has votes or probabilities, train on those. `false` trains on its likeliest class."""
    html: Annotated[bool | None, Role.ROWS, _SAME_SCORE] = None
    """Whether texts with HTML tags are read without them, also by the model. Left out: where a twentieth have some."""
    unreadable: Annotated[Literal["refuse", "keep"], NotSearchable("it changes no training")] = "refuse"
    """What to do where many rows become empty, or equal to a row with another label, once tokenised and cut."""
    outliers: Annotated[Literal["refuse", "keep"], Role.ROWS, _SAME_SCORE] = "refuse"
    """What to do where a few targets or weights are so far from the others that they would decide the model."""
    first_class: Annotated[Literal[0, 1] | None, Role.ROWS, _SAME_SCORE] = None
    """The number that the first line of `class.txt` names. Left out, the labels must show it."""
    sheet: Annotated[str | int | None, Role.ROWS, _SAME_SCORE] = None
    """The name of the workbook's sheet that holds the rows. `*` reads all, with their names as a column. Left out,
    it is found."""
    split_version: Annotated[Literal[1, 2, 3], Role.ROWS, _SAME_SCORE] = 3
    """The rules that choose and split the rows. Stored configs and studies keep theirs, and so their rows."""
    label_names: bool = False
    """Train on each class name as one more text of its class. Pairs, numbers and regression have none."""
    max_len: Annotated[int, Field(ge=8), Role.SHAPE] = 128
    """Tokens per text (or per chunk), special tokens included. Lowered to the encoder's own limit."""
    truncation: Annotated[Literal["head", "tail", "head_tail", "chunks"], Role.SHAPE] = "head"
    """What a longer text keeps: its start, its end, a quarter of the start plus the end, or chunks."""
    max_chunks: Annotated[Count, Role.SHAPE, _CHUNKED] = 8
    """Chunks encoded per text; the rest of the text is cut."""


class GraphData(Data):
    """How a node becomes a sequence."""

    neighbours: Annotated[int, Field(ge=1, le=128), Role.SHAPE, _BERT_LAYERS] = 7
    """How many of its most intimate nodes join a node's sequence (k)."""
    wl_rounds: Annotated[int, Field(ge=0, le=16), _BERT_LAYERS] = 1
    """Weisfeiler-Lehman rounds behind the role embedding. 1 tells nodes apart by degree; 0 not at all."""


class TextModel(Section):
    """The encoder, its pooling and its head."""

    name: Annotated[str, Field(min_length=1), Role.MODEL_PATH, Role.SHAPE] = AUTO
    """A Hugging Face model name, a folder written by `save_pretrained`, or a clstune model folder to go on from.
    `auto`: a small sentence encoder for the data's language."""
    revisions: Annotated[dict[str, str], NotSearchable("it only says which upload a name means")] = {}  # noqa: RUF012
    """For each Hugging Face name, its commit or tag. One that is left out is pinned to the latest when a run begins."""
    prefix: Annotated[str | None, Role.SHAPE] = None
    """Put before every text. Left out, the encoder's own, such as `query: ` for E5."""
    pooling: Annotated[Literal["auto", "cls", "pooler", "mean", "max", "attention"], Role.SHAPE] = "auto"
    """How token states become one vector. `auto` is a sentence-transformers encoder's own pooling, with its Dense
    modules, and `mean` for other encoders. `pooler` is dense + tanh on the first token."""
    pool_layers: Annotated[Annotated[tuple[int, ...], Field(min_length=1)] | Literal["top", "thirds"], Role.SHAPE] = (
        -1,
    )
    """The layers pooled and concatenated: -1 is the last, 0 the first. Layers above them are dropped. `top` is
    the last two and the one at two thirds of the depth; `thirds` is the last layer of each third."""
    chunk_pooling: Annotated[Literal["mean", "max", "attention"], Role.SHAPE, _CHUNKED] = "mean"
    """How a text's chunks are combined."""
    head: Literal["linear", "kernel"] = "linear"
    """`kernel` is fitted after the last step, by kernel ridge regression on the training rows' features."""
    head_init: Annotated[Literal["probe", "random"], When("model.pretrained", (True,)), _STEPPED] = "probe"
    """`probe` fits the head on frozen features before fine-tuning."""
    dropout: Annotated[DropRate, _STEPPED] = 0.1
    """Dropout before the head."""
    encoder_dropout: Annotated[DropRate | None, _STEPPED] = None
    """Every dropout inside the encoder. Left out, the checkpoint's own rates, and 0 for regression."""
    layers: Annotated[Annotated[tuple[Whole, ...], Field(min_length=1)] | None, Role.SHAPE] = None
    """The pretrained layers to keep, from 0, such as `[5, 7, 9, 11]`. A number N means the first N."""
    pretrained: Annotated[bool, Role.SHAPE] = True
    """`false` trains the same architecture from random weights, as deep as `layers` is long."""
    heads: Annotated[Count | None, Role.SHAPE] = None
    """Attention heads; must divide the hidden size. Left out, the checkpoint's number."""

    @field_validator("layers", mode="before")
    @classmethod
    def _expand_depth(cls, value: Any) -> Any:
        if isinstance(value, int) and not isinstance(value, bool):
            if not 1 <= value <= 256:
                raise ValueError("give a depth from 1 to 256, or a list of layers")
            return tuple(range(value))
        return value

    @field_validator("pool_layers", mode="before")
    @classmethod
    def _list_one_layer(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in NAMED_LAYERS:
            raise ValueError(f"give a list of layers, {' or '.join(NAMED_LAYERS)}")
        return value if isinstance(value, str) else as_list(value)

    @field_validator("layers", "pool_layers")
    @classmethod
    def _no_repeats(cls, layers: Any) -> Any:
        if isinstance(layers, tuple) and len(set(layers)) < len(layers):
            raise ValueError("name each layer once")
        return layers


class GraphModel(Section):
    """Graph-BERT's sizes and regularisers."""

    encoder: Annotated[Literal["bert", "average"], Role.SHAPE] = "bert"
    """`average` puts a mean of the most intimate nodes in place of the BERT layers, which suits few labels."""
    reach: Annotated[int, Field(ge=1, le=128), Role.SHAPE, When("model.encoder", ("average",))] = 64
    """How many of its most intimate nodes a node is averaged with."""
    head_init: Literal["probe", "random"] = "random"
    """`probe` fits the head on the untrained encoder's features first."""
    hidden_size: Annotated[Count, Role.SHAPE] = 32
    """Width of the token states."""
    feed_forward_size: Annotated[Count, Role.SHAPE, _BERT_LAYERS] = 32
    """Width of each layer's feed-forward block."""
    layers: Annotated[Count, Role.SHAPE, _BERT_LAYERS] = 2
    """Number of BERT layers."""
    heads: Annotated[Count, Role.SHAPE, _BERT_LAYERS] = 2
    """Attention heads; must divide `hidden_size`."""
    dropout: DropRate = 0.5
    """Dropout on the embeddings and inside the layers, or on the average."""
    attention_dropout: Annotated[DropRate, _BERT_LAYERS] = 0.3
    """Dropout on the attention weights."""
    feature_dropout: DropRate = 0.0
    """Dropout on the nodes' features."""
    smoothing: DropRate = 0.0
    """How far a node's prediction follows its neighbours': the share that is passed on at each of ten hops."""
    residual: Annotated[Literal["none", "raw", "graph_raw"], Role.SHAPE, _BERT_LAYERS] = "graph_raw"
    """Adds maps of the node's features (`raw`), or of its neighbourhood's, to each layer and the logits."""


class Train(Section):
    """The optimiser, its schedule, and how weights are picked."""

    lr: Annotated[NonNegative, _STEPPED] = 5e-5
    """Peak learning rate of the encoder's top layer."""
    head_lr: Annotated[NonNegative | None, _STEPPED] = 1e-3
    """Peak learning rate of the head and of fresh pooling weights. `null`: the same as `lr`."""
    layer_decay: Annotated[float, Field(gt=0, le=1), _STEPPED] = 1.0
    """Each layer below the top, and then the embeddings, gets this factor of the rate above it."""
    weight_decay: Annotated[NonNegative, _STEPPED] = 0.01
    """Applied to matrices; never to biases and norms."""
    warmup: Annotated[Share, _STEPPED] = 0.1
    """Share of the steps over which the rates rise from zero."""
    hold: Annotated[Share, When("train.schedule", ("linear",)), _STEPPED] = 0.0
    """Share of the steps, warm-up included, before the rates begin to fall."""
    epochs: Annotated[Count, When("train.max_steps", (None,)), _STEPPED] = 5
    """Passes over the training data."""
    max_steps: Annotated[Count | None, _STEPPED] = None
    """Optimizer steps, in place of `epochs`."""
    stop_step: Annotated[Count | None, _STEPPED] = None
    """End after this step without shortening the schedule."""
    stop_epoch: Annotated[Positive | None, _STEPPED] = None
    """The same in epochs. A refitted winner's config has it where the trial's best epoch was not its last."""
    batch_size: Annotated[Count | None, Role.RESOLVED, _STEPPED] = 32
    """Examples per forward pass. `null`: the whole training set."""
    grad_accum: Annotated[Count, Role.RESOLVED, _STEPPED] = 1
    """Batches per optimizer step."""
    max_grad_norm: Annotated[Positive | None, _STEPPED] = 1.0
    """Gradient clipping. `null`: none."""
    evals_per_epoch: Annotated[Whole, _STEPPED] = 1
    """Dev evaluations per epoch; there is always one after the last step."""
    metric: Annotated[Metric | None, BeforeValidator(own_metric.named), _SAME_SCORE] = None
    """The dev metric that picks the weights and the trial. Left out: `accuracy`, `micro_f1` for
    multi-label, `pearson` for regression. Your own is `module:function`, or `min:module:function`."""
    smooth: Annotated[bool, _SAME_SCORE] = False
    """Pick the weights and the trial by the smooth score, which a small dev set measures better than the metric."""
    patience: Annotated[Count | None, _STEPPED] = 3
    """Stop after this many evaluations without a better score. `null`: never."""
    class_weights: Annotated[
        Literal["none", "balanced"] | dict[Annotated[str, BeforeValidator(str)], Positive], Role.PROBLEM_BOUND
    ] = "none"
    """`balanced` weighs each class by its inverse frequency (multi-label: each label's positives). `{refund: 3}`
    gives the weights by name, and 1 to the other classes."""
    contrastive: Annotated[NonNegative, _STEPPED] = 0.0
    """Weight of a term that draws together the features of a batch's rows with like targets."""
    optimizer: Annotated[Literal["adamw", "adam"], _STEPPED] = "adamw"
    """`adam` adds the weight decay to the gradient (L2); `adamw` keeps it apart."""
    schedule: Annotated[Literal["linear", "constant"], _STEPPED] = "linear"
    """The rate after warm-up: falling to zero, or level."""
    temperature: Annotated[Positive | None, NotSearchable("it is fitted on dev, and changes no decision")] = None
    """Divides the logits for predicted probabilities. Left out, it is fitted on dev."""
    threshold: Annotated[Share | None, Role.PROBLEM_BOUND] = None
    """The probability from which a multi-label label is predicted. Left out, it is chosen on dev."""
    offsets: Annotated[
        dict[Annotated[str, BeforeValidator(str)], Annotated[float, Field(ge=-30, le=30)]] | None,
        NotSearchable("they are fitted on dev"),
    ] = None
    """What is added to a class's log-odds before the label is decided, such as `{refund: 1.5}`. Left out, they are
    fitted on dev where the metric calls for it, as `macro_f1` does. `{}`: none."""
    seed: Annotated[Whole, Field(lt=2**32), NotSearchable("the best seed is luck and not a better recipe")] = 0
    """Decides initialisation, order and dropout, but not the dev split."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Role.RESOLVED] = "auto"
    """`auto`: bf16 where it is native, fp16 on older GPUs, else fp32."""
    threads: Annotated[Annotated[Count, Field(le=1024)] | None, Role.RESOLVED, _HARDWARE] = None
    """CPU threads. Left out: all cores, or a trial's share."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Role.RESOLVED, _HARDWARE] = "auto"
    """`auto` (CUDA if present, Apple's GPU once `clstune check` has passed on it, else the CPU), `cpu`,
    `cuda`, `cuda:N` or `mps`."""
    fast: bool = True
    """`false` turns off packed batches, the cheaper dropout, the compact embedding table and kept activations."""

    @property
    def ranks_by_smooth(self) -> bool:
        """A user's own metric has no smooth form, so it always decides."""
        return self.smooth and not own_metric.is_own(self.metric)


class TextTrain(Train):
    """Training, with the layers of a pretrained encoder that it leaves alone, and the texts that have no label."""

    freeze: Annotated[Whole | Fraction | Literal["all"], Role.LAYER_BOUND] = 0
    """How many lower layers stay frozen, with the embeddings: a number, or a share such as 0.5. With `all`
    there are no steps, and only the head is fitted."""
    self_training: Annotated[Share, When("model.head", ("kernel",))] = 0.0
    """Fit the kernel head to its own surest labels for the pool too, each with this share of a real row's weight."""
    pool_rows: Annotated[Annotated[Count, Field(le=20_000)], When("train.self_training", (0,), holds=False)] = 5000
    """The most rows of the pool that it labels. Each takes a pass through the encoder."""


class GraphTrain(Train):
    """Training, with the nodes that have no label."""

    self_training: NonNegative = 0.0
    """Weight of a term that holds the nodes outside train, under dropout, to their own sharpened predictions."""
    keep_class_shares: Annotated[bool, When("train.self_training", (0,), holds=False)] = False
    """Shift those predictions until each class is as common as in train. Right where train is a random sample."""


class Adversarial(Section):
    """FGM and PGD."""

    method: Annotated[Literal["none", "fgm", "pgd"], _STEPPED] = "none"
    """Attacks the word-embedding table, the output of frozen layers, or a graph model's feature projection."""
    epsilon: Annotated[Positive, _ATTACKED] = 1.0
    """L2 size of the move (FGM), or radius of the ball (PGD), over the whole table."""
    alpha: Annotated[Positive, _PGD] = 0.3
    """L2 size of each PGD move."""
    steps: Annotated[Count, _PGD] = 3
    """Number of PGD moves."""
    prob: Annotated[Share, _ATTACKED] = 1.0
    """Chance that a step is attacked."""


class Fitted(Section):
    """Which settings a search took from held-out rows. They hold only for the same rows and the same recipe."""

    asked: Annotated[dict[str, Any], _BY_A_SEARCH] = {}  # noqa: RUF012
    """Written by a search: for each key that it filled in, the value that other rows or settings go back to."""
    to: Annotated[str | None, _BY_A_SEARCH] = None
    """Written by a search: a digest of those rows and settings."""
