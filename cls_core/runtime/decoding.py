"""Opens a user's text file."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from cls_core.runtime.errors import InputError

# In a comparison on 21 files, chardet's right answers had 0.07 or more.
_LEAST_CONFIDENCE = 0.05


def remarks_on(encoding: str) -> list[str]:
    """Only Unicode's own encodings can be told from the bytes for certain."""
    is_certain = codecs.lookup(encoding).name.startswith(("utf", "ascii"))
    return [] if is_certain else [f"as {encoding}; if that is wrong, set data.encoding"]


def encoding_of(path: Path) -> str:
    content = path.read_bytes()
    found = chardet.detect(content or b" ", max_bytes=len(content) + 1)
    if not found["encoding"] or found["confidence"] < _LEAST_CONFIDENCE:
        raise InputError(f"{path}: cannot tell the encoding. Save it as UTF-8, or set data.encoding.")
    return found["encoding"]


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
