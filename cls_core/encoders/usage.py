"""How an encoder's makers meant it to be used: its prefix, its pooling and the dense layers after that.

sentence-transformers states these in JSON files. They are read here, since its own loader imports what they name.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from transformers.utils import cached_file

from cls_core.encoders.catalogue import entries
from cls_core.runtime.errors import InputError
from cls_core.runtime.files import json_bytes

_PROMPTS, _MODULES = "config_sentence_transformers.json", "modules.json"
# E5 was trained with a prefix, which only its model card names.
_E5_NAME = re.compile(r"(^|[/-])e5-(small|base|large)(?!.*instruct)", re.IGNORECASE)
_POOLINGS = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "max": "max", "max_tokens": "max"}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


@dataclass(frozen=True)
class Usage:
    """Of the encoder in a folder, or under a name on the hub."""

    source: str
    revision: str | None = None

    def _path(self, name: str) -> Path | None:
        # Offline, a file that was never fetched cannot be told from one that does not exist.
        with suppress(OSError):
            return Path(str(cached_file(self.source, name, revision=self.revision)))
        return None

    def _json(self, name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := self._path(name)) else {}

    def _signature(self) -> np.ndarray | None:
        if (path := Path(self.source, "model.safetensors")).is_file():
            with safe_open(path, "pt") as weights:
                names = [name for name in weights.keys() if name.endswith("embeddings.LayerNorm.weight")]  # noqa: SIM118
                return weights.get_tensor(names[0])[:4].float().numpy() if names else None
        return None

    @cached_property
    def prefix(self) -> str:
        stated = self._json(_PROMPTS)
        if (name := stated.get("default_prompt_name")) in (stated.get("prompts") or {}):
            return str(stated["prompts"][name])
        names = (self.source, str(self._json("config.json").get("_name_or_path")))
        if any(_E5_NAME.search(Path(name).name) for name in names):
            return "query: "
        signature = self._signature()
        known = [entry for entry in entries() if entry.signature] if signature is not None else []
        # The tolerance covers a copy in bf16.
        return next((entry.prefix for entry in known if np.abs(signature - np.array(entry.signature)).max() < 3e-3), "")

    @cached_property
    def _modules(self) -> list[tuple[str, str, dict[str, Any]]]:
        """The kind, folder and config of each module between the encoder and its sentence vector."""
        listed = [(module["type"].rpartition(".")[2], module["path"]) for module in self._json(_MODULES)][1:]
        if listed and listed[-1][0] == "Dense" and self._json("config.json").get("problem_type"):
            # It is a classifier, whose dense layers are its head.
            listed = [module for module in listed if module[0] == "Pooling"][:1]
        while listed and listed[-1][0] == "Normalize":
            listed.pop()  # a head is fitted to vectors of any length
        return [(kind, folder, self._json(f"{folder}/config.json")) for kind, folder in listed]

    def _refusal(self, what: str) -> InputError:
        return InputError(f"model.pooling: {self.source} uses {what}, which clstune lacks. Choose cls, mean or max.")

    @cached_property
    def pooling(self) -> str:
        if not self._modules:
            return "mean"
        kind, _, config = self._modules[0]
        flags = [key.removeprefix("pooling_mode_") for key, is_on in config.items() if "_mode_" in key and is_on]
        modes = np.ravel(config.get("pooling_mode") or flags).tolist()
        if kind != "Pooling" or len(modes) != 1 or modes[0] not in _POOLINGS:
            raise self._refusal(f"the {kind} module {' '.join(modes)}".strip())
        return _POOLINGS[modes[0]]

    @property
    def has_dense_layers(self) -> bool:
        return len(self._modules) > 1

    def dense_layers(self, with_weights: bool) -> nn.Sequential:
        layers = nn.Sequential()
        for kind, folder, config in self._modules[1:]:
            activation = str(config.get("activation_function")).rpartition(".")[2]
            if kind != "Dense" or activation not in _ACTIVATIONS or config.get("use_residual"):
                raise self._refusal(f"the module {folder}")
            linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
            if with_weights:
                safe, pickled = f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"
                path = self._path(safe)
                weights = load_file(path) if path else torch.load(str(self._path(pickled)), "cpu", weights_only=True)
                linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
            layers.extend([linear, _ACTIVATIONS[activation]()])
        return layers

    def files(self, prefix: str, pooling: str, with_dense_layers: bool) -> dict[str, bytes]:
        """The files that state how a model uses this encoder, without the dense layers' weights."""
        dense = [config for _, _, config in self._modules[1:]] if with_dense_layers else []
        # A model's own trained pooling is not part of its encoder.
        configs = {"1_Pooling": {"pooling_mode": _POOLINGS.get(pooling, "mean")}}
        configs.update({f"{number}_Dense": config for number, config in enumerate(dense, start=2)})
        listed = [{"type": folder.partition("_")[2], "path": folder} for folder in ["0_Transformer", *configs]]
        return {
            _PROMPTS: json_bytes({"prompts": {"text": prefix}, "default_prompt_name": "text"}),
            _MODULES: json_bytes(listed),
            **{f"{folder}/config.json": json_bytes(config) for folder, config in configs.items()},
        }
