"""Loads a Hugging Face encoder and reshapes it as the config asks."""

import copy
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedConfig
from transformers.initialization import no_init_weights

from cls_core.config.schema import TextConfig
from cls_core.config.sections import AUTO, TextModel
from cls_core.encoders.usage import Usage
from cls_core.runtime.errors import InputError, first_line, listing, reading
from cls_core.runtime.files import naming_disk_errors, read_folder
from cls_core.tasks.saved_model import is_model_folder, read_description, read_weights, weights_under

# Families whose packed batches are tested against the stock forward pass. DeBERTa-v3 is of the family deberta-v2.
VERIFIED_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "mpnet", "deberta-v2")
# These have an attention of their own, which cannot be replaced or be given another number of heads.
OWN_ATTENTION = ("mpnet", "deberta-v2")
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")

ENCODER_FOLDER = "encoder"


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' load reports and progress bars."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Words the library's errors."""
    try:
        with quietly():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the hub, the file formats and each model class raise their own types
        raise InputError(
            f"model.name: {name} could not be loaded ({first_line(error)}). Give a Hugging Face name that this "
            "machine can reach, or a folder written by save_pretrained. Models that bring their own code are not run."
        ) from error


@dataclass(eq=False)
class Backbone:
    """A checkpoint's architecture and tokenizer. Its weights are read when an encoder is built."""

    name: str
    architecture: Any
    tokenizer: Any
    # The clstune model folder that holds the weights, if it is one.
    trained: Path | None = None
    # When a local folder's files last changed.
    version: tuple[int, ...] = ()
    # Of a name on the hub.
    revision: str | None = None
    fetched: bool = False

    @cached_property
    def usage(self) -> Usage:
        return Usage(str(self.trained / ENCODER_FOLDER) if self.trained else self.name, self.revision)

    def prefix(self, settings: TextModel) -> str:
        with reading(Path(self.name)):
            return self.usage.prefix if settings.prefix is None else settings.prefix

    def pooling(self, settings: TextModel) -> str:
        with reading(Path(self.name)):
            return self.usage.pooling if settings.pooling == AUTO else settings.pooling

    def has_dense_layers(self, settings: TextModel) -> bool:
        """They were trained on the last layer's vector, and so follow no other."""
        is_last = self.kept_layers(settings)[1] == [
            len(settings.layers or range(self.architecture.num_hidden_layers)) - 1
        ]
        with reading(Path(self.name)):
            return settings.pooling == AUTO and is_last and self.usage.has_dense_layers

    def dense_layers(self, settings: TextModel, *, empty: bool = False) -> nn.Sequential:
        """What follows the pooling. `empty` leaves the weights to be loaded."""
        if not self.has_dense_layers(settings):
            return nn.Sequential()
        has_weights = settings.pretrained and not empty
        with _loading(self.name):
            layers = self.usage.dense_layers(has_weights and not self.trained)
            if has_weights and self.trained:
                layers.load_state_dict(weights_under("projection.", read_weights(self.trained)))
        return layers

    def files(self, settings: TextModel) -> dict[str, bytes]:
        """What a model folder needs to read this backbone again: all but the weights."""
        with tempfile.TemporaryDirectory() as folder, naming_disk_errors(Path(folder)):
            self.architecture.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
            usage = self.usage.files(self.prefix(settings), self.pooling(settings), self.has_dense_layers(settings))
            return {
                f"{ENCODER_FOLDER}/{name}": content for name, content in {**read_folder(Path(folder)), **usage}.items()
            }

    @property
    def is_verified(self) -> bool:
        shape = self.architecture
        if shape.model_type == "deberta-v2":
            # The convolution of its second version would mix the texts of a row.
            return shape.relative_attention and not getattr(shape, "conv_kernel_size", 0)
        return shape.model_type in VERIFIED_FAMILIES and not getattr(shape, "is_decoder", False)

    @property
    def _has_usual_attention(self) -> bool:
        return self.is_verified and self.architecture.model_type not in OWN_ATTENTION

    @property
    def first_position(self) -> int:
        after_padding = self.architecture.model_type in _POSITIONS_AFTER_PADDING
        return self.architecture.pad_token_id + 1 if after_padding else 0

    @property
    def max_tokens(self) -> int:
        positions = getattr(self.architecture, "max_position_embeddings", self.tokenizer.model_max_length)
        return int(positions - self.first_position)

    @property
    def has_segments(self) -> bool:
        return getattr(self.architecture, "type_vocab_size", 0) > 1

    def kept_layers(self, settings: TextModel) -> tuple[list[int], list[int]]:
        """The layers that have to run, and the positions among them that are pooled."""
        depth = self.architecture.num_hidden_layers
        layers = list(settings.layers or range(depth))
        if not settings.pretrained:
            layers = list(range(len(layers)))
        elif max(layers) >= depth:
            raise InputError(f"model.layers: {self.name} has layers 0 to {depth - 1}, not {max(layers)}.")
        count, asked = len(layers), settings.pool_layers
        if isinstance(asked, str):
            ends = {"top": (2 * count / 3, count - 1, count), "thirds": (count / 3, 2 * count / 3, count)}[asked]
            asked = tuple(sorted({max(round(end), 1) - 1 for end in ends}))
        if not all(-count <= layer < count for layer in asked):
            raise InputError(
                f"model.pool_layers: {list(asked)} does not fit the {count} layer(s) used of "
                f"{self.name}. Choose from {-count} to -1."
            )
        pooled = [layer % count for layer in asked]
        return layers[: max(pooled) + 1], pooled

    def frozen_layers(self, config: TextConfig) -> int:
        """How many of the kept layers never change."""
        depth, asked = len(self.kept_layers(config.model)[0]), config.train.freeze
        if asked == "all":
            return depth
        if asked >= depth:
            raise InputError(
                f"train.freeze: {asked} leaves none of the {depth} layer(s) used of {self.name} to train. "
                "Give fewer, a share such as 0.5, or all."
            )
        return int(asked * depth) if isinstance(asked, float) else asked

    def configure(self, settings: TextModel) -> Any:
        architecture = copy.deepcopy(self.architecture)
        if settings.encoder_dropout is not None:
            for name, value in architecture.to_dict().items():
                if "dropout" in name and isinstance(value, int | float):
                    setattr(architecture, name, settings.encoder_dropout)
        if settings.heads is not None:
            self._check_heads(settings.heads, settings.pretrained)
            architecture.num_attention_heads = settings.heads
        if not settings.pretrained:
            depth = len(self.kept_layers(settings)[0])
            if kinds := getattr(architecture, "layer_types", None):
                architecture.layer_types = [kinds[index % len(kinds)] for index in range(depth)]
            architecture.num_hidden_layers = depth
        return architecture

    def _check_heads(self, heads: int, pretrained: bool) -> None:
        if heads == self.architecture.num_attention_heads:
            return
        if pretrained and not self._has_usual_attention:
            raise InputError(f"model.heads cannot be changed for {self.name}. Remove it.")
        size = self.architecture.hidden_size
        # Rotary positions turn pairs of values.
        unit = 2 if getattr(self.architecture, "rope_parameters", None) else 1
        if size % (heads * unit):
            fitting = [count for count in range(1, 33) if size % (count * unit) == 0]
            raise InputError(
                f"model.heads: {heads} does not divide {self.name}'s hidden size of {size}. "
                f"Choose from {listing(fitting, 16)}."
            )

    def build_encoder(self, settings: TextModel, *, empty: bool = False) -> tuple[Any, nn.Linear | None]:
        """The encoder, and the checkpoint's pooler if it has one. `empty` leaves the weights to be loaded."""
        architecture = self.configure(settings)
        # Always named, since a checkpoint's config could otherwise pick a kernel to download and run.
        attention = "sdpa" if self._has_usual_attention else "eager"
        options = {"dtype": torch.float32, "attn_implementation": attention, "trust_remote_code": False}
        pooler = None
        with _loading(self.name):
            if empty or (self.trained and settings.pretrained):
                with no_init_weights():
                    encoder = AutoModel.from_config(architecture, **options)
            elif not settings.pretrained:
                encoder = AutoModel.from_config(architecture, **options)
            else:
                encoder, pooler = self._load_pretrained(architecture, options)
        if getattr(encoder, "pooler", None) is not None:
            encoder.pooler = None
        if self.trained and settings.pretrained and not empty:
            with _loading(self.name):
                encoder.load_state_dict(weights_under("encoder.", read_weights(self.trained)))
        self._keep_layers(encoder, settings)
        return encoder, pooler

    def _load_pretrained(self, architecture: Any, options: dict[str, Any]) -> tuple[Any, nn.Linear | None]:
        # Safetensors files are mapped, not read, so after the first time this takes milliseconds.
        encoder, report = AutoModel.from_pretrained(
            self.name,
            config=architecture,
            revision=self.revision,
            weights_only=True,
            # Left on, a GPU's first training step would download a binary from the hub and run it.
            use_kernels=False,
            output_loading_info=True,
            local_files_only=self.fetched,
            **options,
        )
        self.fetched = True
        missing = sorted(report["missing_keys"])
        if untrained := [key for key in missing if not key.startswith("pooler.")]:
            raise InputError(
                f"model.name: {self.name} has no weights for {listing(untrained, 3)}. Use a whole checkpoint, "
                "or set model.pretrained to false."
            )
        pooler = getattr(encoder, "pooler", None)
        dense = getattr(pooler, "dense", pooler)
        return encoder, dense if isinstance(dense, nn.Linear) and not missing else None

    def _keep_layers(self, encoder: Any, settings: TextModel) -> None:
        kept, _ = self.kept_layers(settings)
        layers = layer_list(encoder)
        if layers is None:
            if settings.layers and settings.pretrained:
                raise InputError(f"model.layers: {self.name} shares its weights between layers. Remove the key.")
            return
        chosen = [layers[index] for index in kept]
        del layers[:]
        layers.extend(chosen)
        if kinds := getattr(encoder.config, "layer_types", None):
            encoder.config.layer_types = [kinds[index] for index in kept]
        encoder.config.num_hidden_layers = len(kept)


def layer_list(encoder: Any) -> nn.ModuleList | None:
    """Found by its length, since every family has its own name for it."""
    depth = encoder.config.num_hidden_layers
    return next((m for m in encoder.modules() if isinstance(m, nn.ModuleList) and len(m) == depth), None)


def _read_architecture(name: str, revision: str | None) -> Any:
    """Older checkpoints name their class, such as BertForMaskedLM, and not their family."""
    stated, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    if "model_type" not in stated and "auto_map" not in stated and stated.get("architectures"):
        family = re.split("For|Model", stated["architectures"][0])[0]
        if kind := getattr(transformers, f"{family}Config", None):
            return kind.from_dict(stated)
    return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def read_backbone(name: str, revision: str | None = None) -> Backbone:
    with _loading(name):
        architecture = _read_architecture(name, revision)
        tokenizer = AutoTokenizer.from_pretrained(name, config=architecture, revision=revision, trust_remote_code=False)
    if architecture.is_encoder_decoder or tokenizer.pad_token_id is None or tokenizer.cls_token_id is None:
        raise InputError(f"model.name: {name} is not a BERT-family encoder. Try google-bert/bert-base-uncased.")
    if not len(tokenizer.all_special_ids) < len(tokenizer) <= architecture.vocab_size:
        raise InputError(
            f"model.name: {name} has {architecture.vocab_size:,} embeddings but a tokenizer of {len(tokenizer):,} "
            "tokens. Save the model's own tokenizer into the folder."
        )
    return Backbone(name, architecture, tokenizer, revision=revision)


def _trained_backbone(folder: Path) -> Backbone:
    """The encoder of a clstune model, with only the layers that the model kept."""
    config = read_description(folder).config
    if not isinstance(config, TextConfig):
        raise InputError(f"model.name: {folder} holds a {config.task} model. Give a text model.")
    original = read_backbone(str(folder / ENCODER_FOLDER))
    shape = original.build_encoder(config.model, empty=True)[0].config
    architecture = original.configure(config.model.model_copy(update={"encoder_dropout": None}))
    architecture.num_hidden_layers = shape.num_hidden_layers
    if getattr(shape, "layer_types", None):
        architecture.layer_types = shape.layer_types
    return Backbone(str(folder), architecture, original.tokenizer, folder)


@lru_cache(maxsize=16)
def _cached_backbone(name: str, revision: str | None, version: tuple[int, ...]) -> Backbone:
    backbone = _trained_backbone(Path(name)) if is_model_folder(Path(name)) else read_backbone(name, revision)
    return replace(backbone, version=version)


def load_backbone(settings: TextModel) -> Backbone:
    """Kept warm between trials, unless the folder has changed."""
    name = settings.name
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    return _cached_backbone(
        name, settings.revisions.get(name), tuple(file.stat().st_mtime_ns for file in files if file.is_file())
    )
