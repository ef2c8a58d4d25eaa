"""Settles which upload a config's encoder means."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cls_core.config.schema import REVISIONS, ConfigT, TextConfig
from cls_core.config.sections import AUTO
from cls_core.data.dataset import Inputs
from cls_core.encoders.catalogue import candidate_encoders


def with_encoder(config: ConfigT, inputs: Inputs, others: Iterable[str] = ()) -> ConfigT:
    """With its encoder named, and that and the `others` pinned, so that every worker and later run gets the same."""
    from transformers.utils import cached_file

    if not isinstance(config, TextConfig):
        return config
    own = candidate_encoders(inputs)[0] if config.model.name == AUTO else config.model.name
    revisions = dict(config.model.revisions)
    for name in dict.fromkeys([own, *others]):
        if name not in (AUTO, *revisions) and not Path(name).is_dir():
            with suppress(OSError, ValueError):  # loading it fails later, with a better message
                revisions[name] = Path(str(cached_file(name, "config.json"))).parent.name
    return config.replace({"model.name": own, REVISIONS: revisions})


def is_downloaded(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    files = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")
    with suppress(ValueError):  # what is neither a folder nor a hub name fails with a better message later
        return Path(name).is_dir() or any(isinstance(try_to_load_from_cache(name, file), str) for file in files)
    return True
