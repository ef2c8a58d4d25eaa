"""YAML 1.2 in and out, within limits on its size, depth and aliases."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

from cls_core.runtime.decoding import open_text
from cls_core.runtime.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000


def _reader() -> YAML:
    # YAML 1.2: `2e-5` is a number and `no` is a word.
    return YAML(typ="safe", pure=True)


def _check_extent(text: str, source: object) -> None:
    """Walks the parser's events, so that nothing is built from a file whose aliases multiply or loop."""
    # For each anchor that is complete: how many values it stands for, and how deep they go.
    anchors: dict[str | None, tuple[int, int]] = {}
    # For each collection that is open: its anchor, the count at its start, and the deepest level within it.
    open_collections: list[list[Any]] = [[None, 0, 0]]
    count = 0
    for event in _reader().parse(text):
        level, place = len(open_collections) - 1, f"{source}, line {event.start_mark.line + 1}"
        if isinstance(event, CollectionStartEvent):
            anchors.pop(event.anchor, None)
            open_collections.append([event.anchor, count, level])
            count += 1
        elif isinstance(event, CollectionEndEvent):
            anchor, start, deepest = open_collections.pop()
            anchors[anchor] = (count - start, deepest - level + 1)
            level = deepest
        elif isinstance(event, ScalarEvent):
            anchors[event.anchor] = (1, 0)
            count += 1
        elif isinstance(event, AliasEvent):
            if event.anchor not in anchors:
                raise InputError(f"{place}: the alias *{event.anchor} refers to itself or to nothing. Write it out.")
            size, depth = anchors[event.anchor]
            count, level = count + size, level + depth
        open_collections[-1][2] = max(open_collections[-1][2], level)
        if level > MAX_DEPTH or count > MAX_VALUES:
            raise InputError(
                f"{place}: this passes the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values, aliases included. "
                "Write it more simply."
            )


def parse_yaml(text: str, source: object) -> Any:
    try:
        _check_extent(text, source)
        return _reader().load(text)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark and "\n" in text else str(source)
        problem = getattr(error, "problem", None) or error
        raise InputError(
            f"{place}: not valid YAML ({problem}). Indent with spaces, name each key once, and quote odd values."
        ) from None


def read_yaml(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} passes the limit of {MAX_CHARACTERS:,} characters for settings. Check the path.")
    content = parse_yaml(text, path)
    if content is None:
        raise InputError(f"{path} is empty. Restore it, or write its settings as `key: value` lines.")
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected `key: value` lines, with a space after each colon.")
    return content


def yaml_bytes(content: Mapping[str, Any]) -> bytes:
    writer, stream = YAML(), io.BytesIO()
    writer.width = 4096
    writer.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    writer.dump(content, stream)
    return stream.getvalue()
