"""Opens a user's text file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from cls_core.runtime.errors import InputError

# With every code page allowed, short Western files are taken for Baltic ones.
_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]
_SAMPLE_BYTES = 16 * 2**20


def _sample(path: Path) -> bytes:
    """The start of the file in whole lines, so that memory does not grow with the file."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)
        # A UTF-16 line break has a second byte.
        return sample + b"\0" if file.read(1) == b"\0" else sample


def encoding_of(path: Path) -> str:
    matches = from_bytes(_sample(path), cp_isolation=_ENCODINGS, threshold=10, preemptive_behaviour=False)
    # Its ranking is by how tidy the text looks, which an emoji can spoil; valid UTF-8 is no accident.
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None:
        raise InputError(f"{path}: cannot tell the encoding. Save it as UTF-8, or set data.encoding.")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Every kind of line break reads as a line feed."""
    try:
        encoding = encoding or encoding_of(path)
        text = path.open(encoding=encoding)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except LookupError:
        raise InputError(f"{encoding} is not an encoding. Try utf-8, gb18030 or cp1252.") from None
    try:
        with text:
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} throughout ({error}). Save it as UTF-8, or set data.encoding."
        ) from None
