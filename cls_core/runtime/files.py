"""Writes that leave either the old content or the new, whatever stops them."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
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
def naming_disk_errors(path: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk by errors of their own, which are none of Python's."""
    try:
        yield
    except Exception as error:
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
        raise


def flush(path: Path) -> None:
    """Put a file or a folder's files on the disk, so that they survive a power cut."""
    for file in [path, *path.rglob("*")]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to build a file or folder at; it takes `path`'s place only if the block ends well.

    It is for a path that the caller holds a lock on: the draft has a fixed name, so that a kill leaves no litter.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, old = _partial(path), _partial(path, ".old")
    remove(draft)
    remove(old)
    try:
        yield draft
        if durable:
            flush(draft)
        if draft.is_dir() and path.is_dir():
            path.rename(old)
        draft.replace(path)
        remove(old)
    finally:
        remove(draft)


def write_file(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    """`files` holds bytes, or anything with a buffer, by relative name."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def write_folder(folder: Path, files: Mapping[str, Any]) -> None:
    with replacing(folder) as draft:
        write_files(draft, files)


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


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def megabytes(paths: Iterable[Path]) -> float:
    """Of these files, and those in these folders. One that is linked into several places counts once."""
    sizes = {}
    for file in (file for path in paths for file in (path, *path.rglob("*"))):
        # A running search may remove a file at any time.
        with suppress(OSError):
            sizes.update({(found := file.lstat()).st_ino: found.st_size} if file.is_file() else {})
    return sum(sizes.values()) / 1e6
