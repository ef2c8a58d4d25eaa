"""Settles which weights a config's encoder means: an upload on the hub, or the files of a folder."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cls_core.config.schema import REVISIONS, ConfigT, TextConfig
from cls_core.config.sections import AUTO
from cls_core.data.dataset import Inputs
from cls_core.encoders.catalogue import general_encoders
from cls_core.runtime.files import digest, file_digest


def with_encoder(config: ConfigT, inputs: Inputs, others: Iterable[str] = ()) -> ConfigT:
    """With its encoder named, and that and the `others` pinned, so that every worker and later run gets the same."""
    from transformers.utils import cached_file

    if not isinstance(config, TextConfig):
        return config
    own = general_encoders(inputs)[0] if config.model.name == AUTO else config.model.name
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


def model_files_in(folder: Path) -> dict[str, Path]:
    """What loading reads, by relative name. Optimizer states and other formats of the weights are left behind."""
    # A clstune model has an `encoder` folder, and sentence-transformers a numbered one for each module.
    found = [*folder.iterdir(), *folder.glob("encoder/**/*"), *folder.glob("[0-9]*_*/*")]
    files = sorted(file for file in found if file.is_file() and not file.name.startswith("."))
    skipped = {".pt", ".pth", ".h5", ".msgpack", ".ot", ".onnx", ".py", ".md"}
    converted = {file.parent for file in files if file.suffix == ".safetensors"}
    files = [
        file
        for file in files
        if file.suffix not in skipped and not (file.suffix == ".bin" and file.parent in converted)
    ]
    return {file.relative_to(folder).as_posix(): file for file in files}


def folder_digest(folder: Path) -> str:
    """Numbered folders do not count: the files at the top hold the encoder's weights and list its modules."""
    files = model_files_in(folder).items()
    return digest({name: file_digest(path) for name, path in files if not re.match(r"\d+_.*/", name)})
