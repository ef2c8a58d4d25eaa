"""What a command or a call of `search` asked for, before anything is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from cls_core.runtime.errors import InputError, listing, suggestion

# Beside the package, both in a clone and in an installed wheel.
SHIPPED_SPACES = Path(__file__).resolve().parents[2] / "search_spaces"


@dataclass(frozen=True)
class Request:
    """Without a `space`, that of the `earlier` study is searched."""

    space: str | Path | Mapping[str, Any] | None
    data: str | Path | None = None
    name: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    earlier: str | None = None

    @property
    def space_name(self) -> str:
        return "search" if isinstance(self.space, Mapping) else str(self.space or self.earlier)

    @cached_property
    def path(self) -> Path:
        """Of the search file. Where there is none, a name in the working folder stands for it."""
        name = self.space_name
        if not self.space and not self.earlier:
            raise InputError("Give a search file with --space, such as bert_cls.yaml, or a study with --from.")
        if isinstance(self.space, Mapping) or not self.space:
            return Path(f"{name}.yaml")
        for path in (Path(name), SHIPPED_SPACES / name, SHIPPED_SPACES / f"{name}.yaml"):
            if path.is_file():
                return path
        shipped = sorted(path.name for path in SHIPPED_SPACES.glob("*.yaml"))
        raise InputError(
            f"--space {name}: no such file.{suggestion(name, shipped, 0.6)} Shipped spaces: {listing(shipped)}."
        )

    def study_name(self) -> str:
        if self.name is None:
            stems = [self.path.stem, *([Path(self.data).resolve().stem] if self.data else [])]
            return re.sub(r"[^\w.-]+", "_", "-".join(stems)).lstrip(".-")[:100]
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.name):
            raise InputError(f"--name {self.name!r}: use up to 100 letters, digits, dots, dashes and underscores.")
        return self.name
