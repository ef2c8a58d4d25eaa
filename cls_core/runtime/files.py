"""Writes that leave either the old content or the new, whatever stops them."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL_SUFFIX = ".partial"


def _partial(path: Path, stage: str = "") -> Path:
    return path.with_name(f".{path.name}{stage}{PARTIAL_SUFFIX}")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to build a file or folder at; it takes `path`'s place only if the block ends well.

    If `durable`, it is on the disk by then, and so survives a power cut too.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, old = _partial(path), _partial(path, ".old")
    remove(draft)
    remove(old)
    try:
        yield draft
        for file in [draft, *draft.rglob("*")]:
            if durable and file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        if draft.is_dir() and path.is_dir():
            path.rename(old)
        draft.replace(path)
        remove(old)
    finally:
        remove(draft)


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def write_folder(folder: Path, files: Mapping[str, Any]) -> None:
    """`files` holds bytes, or anything with a buffer, by relative name."""
    with replacing(folder) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)


def read_folder(folder: Path) -> dict[str, bytes]:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def moved(path: str, old_folder: str | Path, new_folder: Path) -> str:
    """Where a path inside `old_folder` is after that folder was moved or copied. Other paths stay."""
    if Path(path).is_relative_to(old_folder) and (found := new_folder / Path(path).relative_to(old_folder)).exists():
        return str(found)
    return path


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def digest(value: Any) -> str:
    """A short name for JSON-like content that is the same in every process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
