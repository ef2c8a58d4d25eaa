"""Which pretrained encoders suit some data, by the language of its texts."""

from collections import Counter
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

from cls_core.config.fields import Section
from cls_core.config.yaml_text import parse_yaml
from cls_core.data.dataset import Inputs

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 300, 300
# Data is in a language where this share of its rows is. The detector misreads a few short rows of any file.
_NEARLY_ALL, _SOME = 0.9, 0.2
# Multilingual encoders are large downloads.
_MOST_FOR_OTHER_LANGUAGES = 3


class Encoder(Section):
    """One encoder of `catalogue.yaml`, which explains the fields."""

    name: str
    languages: tuple[str, ...] | Literal["many"]
    embeds: bool = False
    prefix: str = ""
    signature: tuple[float, ...] = ()


@cache
def entries() -> list[Encoder]:
    path = Path(__file__).with_name("catalogue.yaml")
    return [Encoder(**entry) for entry in parse_yaml(path.read_text("utf-8"), path)]


@cache
def _detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True, min_confidence=0.5)


@lru_cache(maxsize=4)
def _languages(texts: tuple[str, ...]) -> Counter[str]:
    found = Counter(_detector().classify(text)[0] for text in texts)
    del found["und"]
    # Single words and codes are too short to tell, so their script has to do.
    return found or Counter("en" if text.isascii() else "und" for text in texts)


def _suitable(inputs: Inputs) -> list[Encoder]:
    rows = range(0, len(inputs), max(1, len(inputs) // _SAMPLE_ROWS))
    counts = _languages(tuple(inputs.describe(row)[:_SAMPLE_CHARACTERS] for row in rows))
    english = [entry for entry in entries() if entry.languages == ("en",)]
    if counts["en"] >= _NEARLY_ALL * counts.total():
        return english
    multilingual = [entry for entry in entries() if entry.languages == "many"]
    if counts["en"] >= _SOME * counts.total():
        # Both kinds are screened, and the scores decide.
        return [multilingual[0], *english[:2], multilingual[1]]
    language = counts.most_common(1)[0][0]
    return [entry for entry in entries() if entry in multilingual or language in entry.languages][
        :_MOST_FOR_OTHER_LANGUAGES
    ]


def candidate_encoders(inputs: Inputs) -> list[str]:
    """The encoders worth screening. The first is small, and reads all of the data's languages."""
    return [entry.name for entry in _suitable(inputs)]


def best_single_encoder(inputs: Inputs) -> str:
    """For work that has no time to screen: the largest sentence encoder for the language."""
    return [entry.name for entry in _suitable(inputs) if entry.embeds][-1]
