"""Writes where the user says, such as `--out`. Nothing but an earlier output of ours is ever replaced."""

import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from cls_core.runtime.errors import InputError
from cls_core.runtime.files import PARTIAL_SUFFIX, digest, file_digest, flush, naming_disk_errors, remove


@contextmanager
def _own_draft(path: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """An empty file or folder that no other command has, with the permissions of what it is to replace."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with naming_disk_errors(path):
            create(draft)
            if path.exists():
                shutil.copymode(path, draft)
            yield draft
    finally:
        remove(draft)


def _receipt(path: Path) -> Path:
    """Holds a digest of what was last written to the path. A user's own table can look just like an output."""
    return user_cache_path("clstune") / "outputs" / digest(str(path.resolve()))


def _is_input(path: Path, source: str | Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()) if source == "-" else Path(source).stat())
    return False


def check_output_file(path: Path, option: str, source: str | Path | None = None) -> None:
    """Refuse a path whose content would be lost. `source` is the command's input."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{option} {path} is not a regular file. Give a file name.")
    if source and _is_input(path, source):
        raise InputError(f"{option} {path} is the input file, which would be lost. Choose another name.")
    receipt = _receipt(path)
    if path.stat().st_size and not (receipt.is_file() and file_digest(path) in receipt.read_text().split()):
        raise InputError(
            f"{option} {path} exists, and is not as clstune wrote it. Choose another name, or delete it first."
        )


@contextmanager
def output_file(path: Path, option: str) -> Iterator[Path]:
    """Yield a path to write at. It takes `path`'s place, and its permissions, if the block ends well."""
    target = path.resolve()
    with _own_draft(target, Path.touch) as draft:
        yield draft
        flush(draft)
        # Again, since the file may have appeared or been edited meanwhile.
        check_output_file(path, option)
        # The last few digests, so that a kill just here leaves the old output replaceable too.
        with suppress(OSError):
            (receipt := _receipt(target)).parent.mkdir(parents=True, exist_ok=True)
            earlier = receipt.read_text().split()[-3:] if receipt.exists() else []
            receipt.write_text(" ".join([*earlier, file_digest(draft)]))
        draft.replace(target)


@contextmanager
def output_folder(path: Path, option: str) -> Iterator[Path]:
    """Yield a folder to fill. It takes the place of `path`, which must be new or empty, if the block ends well."""
    refusal = InputError(f"{path} already holds something. Choose another {option} folder; nothing was changed.")
    target = path.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise refusal
    with _own_draft(target, Path.mkdir) as draft:
        yield draft
        flush(draft)
        try:
            # The system refuses both where another command has put something there meanwhile.
            with suppress(FileNotFoundError):
                target.rmdir()
            draft.rename(target)
        except OSError:
            if target.exists():
                raise refusal from None
            raise
