"""Tables that are spread over several files: shards, a text file beside its label file, and a folder per class."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from cls_core.data.formats.archives import Entry
from cls_core.data.formats.table import MAX_CELL_CHARACTERS, ReadOptions, Row, Table, column_key
from cls_core.runtime.decoding import encoding_of, open_text, remarks_on
from cls_core.runtime.errors import InputError, listing

_ONE_OF_MANY = re.compile(r"(?P<number>\d+)-of-(?P<total>\d{1,6})")
_PART = re.compile(r"(?:part|shard|chunk|^train|^test|^dev|^val[a-z]*)[-_.]?(?P<number>\d+)", re.IGNORECASE)
_LABEL_WORDS = {"label", "labels", "y", "tgt", "target", "targets", "tags"}
_TEXT_WORDS = {"text", "texts", "x", "sentence", "sentences", "data", "src", "seq", "in", "input", "inputs", "txt"}
_LINE_SUFFIXES = {"", ".txt", *(f".{word}" for word in _LABEL_WORDS | _TEXT_WORDS)}
# A folder of texts that have no class, as aclImdb has.
_UNLABELLED_FOLDERS = ("unsup", "unlabeled", "unlabelled")


def as_shards(files: Sequence[Entry]) -> list[Entry] | None:
    """In their order, if the files are the numbered parts of one table."""
    numbered, kinds = {}, set()
    for file in files:
        name = file.path.name
        if not (found := _ONE_OF_MANY.search(name) or _PART.search(name)):
            return None
        numbered[int(found["number"])] = file
        kinds.add((name[: found.start("number")], file.plain_name.suffix, found.groupdict().get("total")))
    if len(kinds) != 1 or len(numbered) < len(files):
        return None
    ((_, _, total),), first = kinds, min(1, *numbered)
    is_whole = sorted(numbered) == list(range(first, first + int(total or len(files))))
    if total and not is_whole:
        raise InputError(
            f"{files[0].parent.source} has {len(files)} of {int(total)} shards "
            f"({listing([file.path.name for file in files], 3)}). Copy the rest, or name one file in data.train."
        )
    return [numbered[number] for number in sorted(numbered)] if is_whole else None


def read_shards(shards: Sequence[Entry], read: Callable[[Entry], Table]) -> Table:
    """Rows are numbered on from file to file, and a place names the file.

    The columns are the first file's. Numbered shards must all have those, and other files a text and a label at least.
    """
    tables, starts = [read(shards[0])], [0]
    keys = list(map(column_key, tables[0].names or range(tables[0].width)))

    are_alike = not tables[0].names or all(
        _ONE_OF_MANY.search(s.path.name) or _PART.search(s.path.name) for s in shards
    )

    def rows() -> Iterator[Row]:
        number = 0
        for index, shard in enumerate(shards):
            if index:
                tables.append(read(shard))
                starts.append(number)
            own = list(map(column_key, tables[-1].names or range(tables[-1].width)))
            if sorted(own) != sorted(keys) and (are_alike or len(set(own) & set(keys)) < 2):
                raise InputError(f"{shard.source} has other columns than {shards[0].source}. Give all files the same.")
            order = range(len(keys)) if own == keys else [own.index(key) if key in own else None for key in keys]
            for own_number, cells in tables[-1].rows:
                yield (number := starts[-1] + own_number), [None if at is None else cells[at] for at in order]

    def locate(number: int) -> str:
        index = bisect_right(starts, number - 1) - 1
        return tables[index].place(number - starts[index])

    source = f"{shards[0].source} to {shards[-1].path.name}"
    return Table(source, tables[0].names, len(keys), rows(), remarks=tables[0].remarks, locate=locate)


def _words(file: Entry) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", file.path.name.lower()))


def label_file_of(texts: Entry) -> Entry | None:
    """The file beside this one that has its labels, as train_labels.txt has those of train_text.txt."""
    if _words(texts) & _LABEL_WORDS or texts.path.suffix.lower() not in _LINE_SUFFIXES:
        return None
    siblings = (file for file in texts.parent.children() if file.path.suffix.lower() in _LINE_SUFFIXES)
    labels = (file for file in siblings if _words(file) & _LABEL_WORDS and file.path.is_file())
    own = _words(texts) - _TEXT_WORDS
    found = [file for file in labels if _words(file) - _LABEL_WORDS - _TEXT_WORDS == own]
    return found[0] if len(found) == 1 else None


def read_parallel(texts: Entry, labels: Entry, options: ReadOptions) -> Table:
    def rows() -> Iterator[Row]:
        with open_text(texts.path, encoding) as first, open_text(labels.path, options.encoding) as second:
            for number, (text, label) in enumerate(zip_longest(first, second), start=1):
                if (text is None and label.strip()) or (label is None and text.strip()):
                    longer, shorter = (labels, texts) if text is None else (texts, labels)
                    raise InputError(
                        f"{longer.source}, line {number}: {shorter.source} has ended, so texts and labels do not "
                        "line up. Give both one line for each row."
                    )
                if text is not None and label is not None:
                    yield number, (text, label.strip())

    encoding = options.encoding or encoding_of(texts.path)
    remarks = [f"labels from {labels.path.name}", *remarks_on(encoding)]
    return Table(texts.source, ["text", "label"], 2, rows(), remarks=remarks)


def class_folders(folder: Entry) -> dict[str, list[Entry]]:
    """Each subfolder's files, if there are several subfolders and they hold nothing but texts."""
    found = {child.path.name: child.children() for child in folder.children() if child.path.is_dir()}
    is_text = re.compile(r"|\.(txt|text|md|eml|\d+)", re.IGNORECASE).fullmatch
    holds_texts = all(is_text(file.path.suffix) and file.path.is_file() for files in found.values() for file in files)
    return found if holds_texts and sum(map(bool, found.values())) > 1 else {}


def read_class_folders(folder: Entry, classes: dict[str, list[Entry]], options: ReadOptions) -> Table:
    files = [(name, file) for name, members in classes.items() for file in members]

    def rows() -> Iterator[Row]:
        for number, (name, file) in enumerate(files, start=1):
            with open_text(file.path, options.encoding) as text:
                content = text.read(MAX_CELL_CHARACTERS + 1)
            yield number, (f"{name}/{file.path.name}", content, None if name.lower() in _UNLABELLED_FOLDERS else name)

    return Table(
        folder.source,
        ["id", "text", "label"],
        3,
        rows(),
        remarks=["a folder for each class"],
        locate=lambda number: files[number - 1][1].source,
    )
