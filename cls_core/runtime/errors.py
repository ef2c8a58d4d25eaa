"""The errors that users are meant to see, and helpers for wording them."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

# Control characters other than tab and line feed, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Below this similarity a suggestion is more often another word than the one that was meant.
_SUGGESTION_CUTOFF = 0.75
# The options in a message, unless they belong to a whole command that it tells the user to run.
_OPTION = re.compile(
    r"(?P<command>clstune \w+ .*)"
    r"|--set (?:'(?P<quoted_key>[\w.]+)=(?P<quoted_value>[^']+)'|(?P<key>[\w.]+)=(?P<value>\S*[^\s.,]))"
    r"|(?<![\w'\"-])--(?P<option>set|data|name|out|space|from|trials|by|keep|explain|(?:text|label)-column|fold-dev)\b"
    r"(?: (?P<placeholder>[A-Z]+)\b)?"
)
_ARGUMENTS = {"set": "overrides", "from": "from_study", "text-column": "text_columns"}
_WORDS = {"true": "True", "false": "False", "null": "None"}


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot command a terminal."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


def _as_argument(found: re.Match[str]) -> str:
    if found["command"]:
        return found[0]
    if key := found["key"] or found["quoted_key"]:
        value = found["value"] or found["quoted_value"]
        parts = re.split(r"([][,])", value) if value.startswith("[") else [value]
        spelt = (_WORDS.get(part) or (part if re.fullmatch(r"[][,]|[\d.]*", part) else f'"{part}"') for part in parts)
        return f'overrides={{"{key}": {"".join(spelt)}}}'
    name = _ARGUMENTS.get(found["option"], found["option"].replace("-", "_"))
    return f"`{name}={found['placeholder']}`" if found["placeholder"] else f"`{name}`"


class InputError(Exception):
    """Something the user can mend. Each problem names its place and its remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*dict.fromkeys(map(printable, problems)))

    def __str__(self) -> str:
        """With a command's options as the arguments that a function takes for them."""
        return _OPTION.sub(_as_argument, self.for_command())

    def for_command(self) -> str:
        if len(self.args) == 1:
            return self.args[0]
        return f"{len(self.args)} problems:\n" + "\n".join(f"  - {problem}" for problem in self.args)


class WorkFailed(Exception):
    """The input was accepted, but the work could not be done."""


class Diverged(WorkFailed):
    """The loss stopped being a number."""


class OutOfMemory(WorkFailed):
    """Even one example at a time does not fit."""


class Problems:
    """Gathers the problems of several checks, so that the user can mend them in one go."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, problem: str) -> None:
        self.found.append(problem)

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.found.extend(error.args)

    def raise_if_any(self) -> None:
        if self.found:
            raise InputError(*self.found)


def suggestion(word: str, valid: Iterable[str], cutoff: float = _SUGGESTION_CUTOFF) -> str:
    """A sentence that offers the valid word which `word` looks like a slip for, or nothing."""
    nearest = difflib.get_close_matches(word, list(valid), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def listing(items: Sequence[object], most: int = 8) -> str:
    most += len(items) == most + 1
    shown = ", ".join(str(item) for item in items[:most])
    return printable(shown if len(items) <= most else f"{shown} and {len(items) - most:,} more")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Words whatever goes wrong while one file of a model folder is read."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # JSON, safetensors and torch each raise their own types
        raise InputError(f"{path} is damaged ({first_line(error)}). Copy the folder again.") from None
