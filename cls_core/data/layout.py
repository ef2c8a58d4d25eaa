"""Finds the train, dev and test files that a config points at."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cls_core.config.files import HUB_PREFIX
from cls_core.config.sections import TextData
from cls_core.data.dataset import SPLIT_NAMES
from cls_core.data.formats.arrow_files import is_saved_dataset, read_hub_dataset
from cls_core.data.formats.reading import SUFFIXES, read_table
from cls_core.data.formats.table import ReadOptions, Table
from cls_core.runtime.decoding import open_text
from cls_core.runtime.errors import InputError, listing

_CLASS_FILES = ("class.txt", "classes.txt")
_NOT_DATA = re.compile(r"[.~].*|(readme|licen[sc]e|class|classes|dataset_dict|dataset_infos?)\..*", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    # Opens each split that exists.
    splits: dict[str, Callable[[], Table]]
    class_names: list[str]


def _data_files(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.is_file() and path.suffix.lower() in SUFFIXES)
    return sorted(path for path in files if not _NOT_DATA.fullmatch(path.name))


def _find_split(folder: Path, split: str) -> Path | None:
    names = SPLIT_NAMES[split]
    files = _data_files(folder)
    found = [path for path in files if path.stem.lower() in names]
    for child in sorted(folder.iterdir()):
        if child.is_dir() and child.name.lower() in names:
            found += [child] if is_saved_dataset(child) else _data_files(child)
    found = found or [path for path in files if set(re.findall("[a-z]+", path.stem.lower())) & set(names)]
    if len(found) > 1:
        raise InputError(
            f"{folder}: the {split} split could be {listing([path.relative_to(folder) for path in found])}. "
            "Keep one, or name the files in data.train, data.dev and data.test."
        )
    return found[0] if found else None


def _find_in_folder(folder: Path) -> dict[str, Path]:
    for place in (folder, folder / "data"):
        if place.is_dir() and _find_split(place, "train"):
            return {split: path for split in SPLIT_NAMES if (path := _find_split(place, split))}
    files = _data_files(folder)
    if len(files) == 1 and not _find_split(folder, "test"):
        return {"train": files[0]}
    raise InputError(
        f"{folder} has no training file such as train.csv (found: {listing([f.name for f in files]) or 'no data'}). "
        "Rename one, or name it in data.train."
    )


def _class_names(train: Path, encoding: str | None) -> list[str]:
    folders = [train.parent, train.parent.parent] if train.parent.name in ("data", "train") else [train.parent]
    for path in (folder / name for folder in folders for name in _CLASS_FILES):
        if path.is_file():
            with open_text(path, encoding) as text:
                names = [line.strip() for line in text if line.strip()]
            if len(set(names)) < len(names):
                raise InputError(f"{path} names a class twice. Give each class its own line and name.")
            return names
    return []


def _hub_layout(name: str) -> dict[str, Callable[[], Table]]:
    tables = read_hub_dataset(name)
    found = {split: next((key for key in names if key in tables), None) for split, names in SPLIT_NAMES.items()}
    if not found["train"]:
        raise InputError(f"{HUB_PREFIX}{name} has no train split (found: {listing(list(tables))}).")
    return {split: partial(tables.__getitem__, key) for split, key in found.items() if key}


@contextmanager
def find_layout(data: TextData, options: ReadOptions) -> Iterator[Layout]:
    files: dict[str, Path] = {}
    splits: dict[str, Callable[[], Table]] = {}
    if data.path and data.path.startswith(HUB_PREFIX):
        splits = _hub_layout(data.path.removeprefix(HUB_PREFIX))
    elif data.path:
        path = Path(data.path)
        files = _find_in_folder(path) if path.is_dir() and not is_saved_dataset(path) else {"train": path}
    elif not data.train:
        raise InputError("There is no data. Give --data PATH, or set data.path to a file or a folder of splits.")
    files.update({split: Path(name) for split in SPLIT_NAMES if (name := getattr(data, split))})
    if len(set(files.values())) < len(files):
        raise InputError(f"One file is given for two splits ({listing(list(files.values()))}). Give each its own.")
    splits.update({split: partial(read_table, path, options) for split, path in files.items()})
    yield Layout(splits, _class_names(files["train"], data.encoding) if "train" in files else [])
