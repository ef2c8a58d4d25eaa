"""Finds the train, dev and test files that a config points at, and the one table that a prediction reads."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from cls_core.config.fields import as_list
from cls_core.config.files import HUB_PREFIX
from cls_core.config.sections import TextData
from cls_core.data.dataset import SPLIT_NAMES
from cls_core.data.formats.archives import PACKED_SUFFIXES, Entry, unpacked
from cls_core.data.formats.arrow_files import is_saved_dataset, read_hub_dataset
from cls_core.data.formats.file_sets import as_shards, class_folders, label_file_of
from cls_core.data.formats.reading import SUFFIXES, UNREAD, read_parts, standard_input
from cls_core.data.formats.table import ReadOptions, Table, with_nested_fields
from cls_core.runtime.decoding import open_text
from cls_core.runtime.errors import InputError, listing

_CLASS_FILES = ("class.txt", "classes.txt")
_NOT_DATA = re.compile(r"(readme|licen[sc]e|class|classes|dataset_dict|dataset_infos?)\..*", re.IGNORECASE)


class _Opener(Protocol):
    """Opens one split."""

    def __call__(self, options: ReadOptions) -> Table: ...


@dataclass(frozen=True)
class Layout:
    """The splits that exist, and the names that class.txt gives to numbered labels."""

    splits: dict[str, _Opener]
    class_names: list[str]


def _data_files(folder: Entry) -> list[Entry]:
    """Without the label files that belong to one of the others. YAML is data only where nothing else is."""
    files = [file for file in folder.children() if file.path.is_file() and not _NOT_DATA.fullmatch(file.path.name)]
    partners = {file: label_file_of(file) for file in files} if len(files) < 100 else {}
    # These are taken only so that the refusal can name their format.
    unread = [file for file in files if file.path.suffix.lower() in UNREAD]
    files = [file for file in files if file.path.suffix.lower() in (*SUFFIXES, *PACKED_SUFFIXES) or partners.get(file)]
    files = [file for file in files if file not in partners.values()]
    # An archive beside what was unpacked from it is the same data again.
    unpacked_stems = {file.path.stem for file in files if file.path.suffix.lower() not in PACKED_SUFFIXES}
    files = [
        f for f in files if f.path.suffix.lower() not in PACKED_SUFFIXES or f.plain_name.stem not in unpacked_stems
    ]
    return [file for file in files if file.path.suffix.lower() not in (".yml", ".yaml")] or files or unread


def _find_split(folder: Entry, split: str) -> list[Entry]:
    """One file or folder, the shards of one table, or nothing."""
    names, files = SPLIT_NAMES[split], _data_files(folder)
    found = [file for file in files if file.plain_name.stem.lower() in names]
    for child in folder.children():
        if child.path.is_dir() and child.path.name.lower() in names:
            found += [child] if is_saved_dataset(child.path) or class_folders(child) else _data_files(child)
    found = found or [file for file in files if set(re.findall("[a-z]+", file.plain_name.stem.lower())) & set(names)]
    parts = (as_shards(found) if found else None) or found
    if len(found) > 1 and parts is found:
        raise InputError(
            f"{folder.source}: the {split} split could be {listing([f.path.relative_to(folder.path) for f in found])}. "
            "Keep one, or name the files in data.train, data.dev and data.test."
        )
    return parts


def _find_splits(entry: Entry, cleanup: ExitStack, named: Collection[str] = ()) -> dict[str, list[Entry]]:
    """The splits that are `named` elsewhere are not looked for, so that naming one settles a doubt about it."""
    entry = unpacked(entry, cleanup)
    if not entry.path.is_dir() or is_saved_dataset(entry.path):
        return {"train": [entry]}
    for place in (entry, entry / "data"):
        wanted = [split for split in SPLIT_NAMES if split not in named and place.path.is_dir()]
        found = {split: parts for split in wanted if (parts := _find_split(place, split))}
        if "train" in found or (found and "train" in named):
            return found
    if "train" in named:
        return {}
    if class_folders(entry):
        return {"train": [entry]}
    files = _data_files(entry)
    if only := (as_shards(files) if files else None) or (files if len(files) == 1 else None):
        return {"test" if _find_split(entry, "test") else "train": only}
    raise InputError(
        f"{entry.source} has no training file such as train.csv (found: "
        f"{listing([file.path.name for file in files]) or 'no data'}). Rename one, or name it in data.train."
    )


def _class_names(train: Entry, encoding: str | None) -> list[str]:
    folders = [train.parent, train.parent.parent] if train.path.parent.name in ("data", "train") else [train.parent]
    for file in (folder / name for folder in folders for name in _CLASS_FILES):
        if file.path.is_file():
            with open_text(file.path, encoding) as text:
                names = [line.strip() for line in text if line.strip()]
            if len(set(names)) < len(names):
                raise InputError(f"{file.source} names a class twice. Give each class its own line and name.")
            return names
    return []


def _hub_splits(name: str) -> dict[str, _Opener]:
    tables = read_hub_dataset(name)
    found = {split: next((key for key in names if key in tables), None) for split, names in SPLIT_NAMES.items()}
    if not found["train"]:
        raise InputError(f"{HUB_PREFIX}{name} has no train split (found: {listing(list(tables))}).")
    return {split: partial(with_nested_fields, tables[key]) for split, key in found.items() if key}


@contextmanager
def find_layout(data: TextData) -> Iterator[Layout]:
    with ExitStack() as cleanup:
        files: dict[str, list[Entry]] = {}
        splits: dict[str, _Opener] = {}
        if data.path and data.path.startswith(HUB_PREFIX):
            splits = _hub_splits(data.path.removeprefix(HUB_PREFIX))
        elif data.path:
            files = _find_splits(Entry.at(data.path), cleanup, [split for split in SPLIT_NAMES if getattr(data, split)])
        for split in SPLIT_NAMES:
            if names := as_list(getattr(data, split)):
                files[split] = [part for name in names for part in _one_table(Entry.at(name), cleanup)]
        if "train" not in {*files, *splits}:
            what = f"{data.path} has no training file" if data.path else "There is no data"
            raise InputError(f"{what}. Give --data PATH, or set data.path to a file or a folder of splits.")
        if len({part.path for parts in files.values() for part in parts}) < sum(map(len, files.values())):
            sources = listing([part.source for parts in files.values() for part in parts])
            raise InputError(f"One file is given for two splits ({sources}). Give each its own.")
        splits.update({split: partial(read_parts, parts, cleanup=cleanup) for split, parts in files.items()})
        yield Layout(splits, _class_names(files["train"][0], data.encoding) if "train" in files else [])


def _one_table(entry: Entry, cleanup: ExitStack) -> list[Entry]:
    found = _find_splits(entry, cleanup)
    if len(found) > 1:
        sources = listing([parts[0].source for parts in found.values()])
        raise InputError(f"{entry.source} holds several splits ({sources}). Name one of them.")
    return next(iter(found.values()))


@contextmanager
def open_table(name: str | Path, options: ReadOptions) -> Iterator[Table]:
    """A file, a folder that holds one table, or standard input for `-`."""
    with ExitStack() as cleanup:
        parts = [standard_input(cleanup)] if str(name) == "-" else _one_table(Entry.at(name), cleanup)
        yield read_parts(parts, options, cleanup)
