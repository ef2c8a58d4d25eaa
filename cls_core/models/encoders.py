"""Which pretrained encoders are worth screening for some data."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cls_core.config.schema import REVISIONS, RunConfig, TextConfig
from cls_core.data.dataset import Inputs
from cls_core.tasks.text.task import is_chinese

# The smallest comes first, so that a model exists early. Then the likeliest best, in case time runs out.
_ENGLISH = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-base-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
)
_MULTILINGUAL = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/paraphrase-multilingual-mpnet-base-v2",
)
_CHINESE = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "google-bert/bert-base-chinese",
    _MULTILINGUAL[1],
)
# Frequent in English and rare in its neighbours, which rules out `a`, `in`, `is`, `me` and `was`.
_ENGLISH_WORDS = frozenset(
    "the and of to that it for you with this are have not what how my be from they can at by why".split()  # noqa: SIM905
)
# English prose has over 15% of those words, and headlines or keywords have less.
_SURELY_ENGLISH, _PERHAPS_ENGLISH = 0.08, 0.02


def candidate_encoders(inputs: Inputs) -> list[str]:
    """By the language of a sample. Where that is unclear, both kinds are screened and the scores decide."""
    if is_chinese(inputs):
        return list(_CHINESE)
    sample = " ".join(inputs.describe(row)[:500] for row in range(0, len(inputs), max(1, len(inputs) // 500)))
    words = re.findall(r"[^\W\d_]+", sample.casefold())
    english = sum(word in _ENGLISH_WORDS for word in words) / max(len(words), 1)
    foreign = sum(not word.isascii() for word in words) / max(len(words), 1)
    if english >= _SURELY_ENGLISH and foreign < 0.01:
        return list(_ENGLISH)
    if english < _PERHAPS_ENGLISH and foreign >= 0.01:
        return [*_MULTILINGUAL, "FacebookAI/xlm-roberta-base"]
    return [_ENGLISH[0], _MULTILINGUAL[0], _ENGLISH[1], _MULTILINGUAL[1]]


def best_single_encoder(inputs: Inputs) -> str:
    """For work that has no time to screen: the base-sized sentence encoder for the language."""
    return _ENGLISH[2] if _ENGLISH[2] in candidate_encoders(inputs) else _MULTILINGUAL[1]


def with_revisions(config: RunConfig, others: Iterable[str] = ()) -> RunConfig:
    """With its encoder and the `others` pinned, so that every worker and every later run gets the same weights."""
    from transformers.utils import cached_file

    if not isinstance(config, TextConfig):
        return config
    revisions = dict(config.model.revisions)
    for name in dict.fromkeys([config.model.name, *others]):
        if name not in revisions and not Path(name).is_dir():
            with suppress(OSError, ValueError):  # loading it fails later, with a better message
                revisions[name] = Path(str(cached_file(name, "config.json"))).parent.name
    return config.replace({REVISIONS: revisions})


def is_downloaded(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    files = ("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json")
    with suppress(ValueError):  # what is neither a folder nor a hub name fails with a better message later
        return Path(name).is_dir() or any(isinstance(try_to_load_from_cache(name, file), str) for file in files)
    return True
