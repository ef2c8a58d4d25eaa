"""What a study was asked to do."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cls_core.config.files import parse_config
from cls_core.config.migrations import FORMAT_VERSION
from tune.study.settings import SearchSettings
from tune.study.space import Dimension, Space


@dataclass(frozen=True)
class Definition:
    """Most of it must stay the same for the study's runs to be comparable; see `compatibility`."""

    experiment: str
    # Base's settings by dotted key.
    base: dict[str, Any]
    dimensions: list[Dimension]
    settings: SearchSettings
    # Digests of each split and of the labels, and of each local model folder by its path.
    data: dict[str, str]
    folders: dict[str, str]
    # What the screen stage tries.
    encoders: list[str] = field(default_factory=list)
    # A digest of the search file, if it is one of the shipped ones.
    edition: str | None = None
    # The format in which the study began. Keys added since then keep the values that the migration gave them.
    first_format: int = FORMAT_VERSION
    # The search file's name, and the rows of each split.
    source: str = ""
    rows: dict[str, int] = field(default_factory=dict)
    # The earlier study whose winner is this one's base.
    started_from: str | None = None

    @cached_property
    def space(self) -> Space:
        return Space(parse_config(self.base), self.dimensions)


class Defined:
    """Short names for the parts of a `definition` that are used most."""

    definition: Definition

    @property
    def space(self) -> Space:
        return self.definition.space

    @property
    def settings(self) -> SearchSettings:
        return self.definition.settings

    @property
    def metric(self) -> str:
        return str(self.space.base.train.metric)
