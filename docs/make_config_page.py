"""Writes config.md from the schema: `make docs`. A test fails when the page is out of date."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cls_core.config.fields import described_keys
from cls_core.config.files import parse_config
from cls_core.config.schema import GraphConfig, TextConfig
from tune.study.settings import SearchSettings

PAGE = Path(__file__).with_name("config.md")
_INTRODUCTION = """# Config reference

<!-- Written by `make docs` from cls_core/config/sections.py and tune/study/settings.py. -->

A run config is YAML 1.2 with the sections `data`, `model`, `train` and `adversarial`, and `task: text` (the default)
or `task: graph`. Keys may be nested or dotted, and unknown keys are refused. Paths in a file are relative to that
file. `--set KEY=VALUE` changes one key, and `clstune keys` lists them. A saved config also holds
`format_version` and `working_folder`, and must have every key.
"""


def _rows(model: type[BaseModel], prefix: str = "", defaults: Mapping[str, Any] | None = None) -> Iterator[str]:
    return (
        f"| `{key}` | `{default}` | {meaning} |" for key, default, meaning in described_keys(model, prefix, defaults)
    )


def page() -> str:
    text = list(_rows(TextConfig))
    graph = [row for row in _rows(GraphConfig, "", parse_config({"task": "graph"}).flat()) if row not in text]
    sections = {
        "Text runs": text,
        "Graph runs\n\nThese keys are added or differ. Of the other `data` and `model` keys above, only `data.path`, "
        "`data.encoding`,\n`data.problem`, `data.dev_fraction` and `data.fold_dev` apply, and "
        "`train.freeze` does not.": graph,
        "The `search` section": list(_rows(SearchSettings, "search.")),
    }
    header = "| Key | Default | Meaning |\n|---|---|---|"
    return "\n".join([_INTRODUCTION, *("\n".join([f"## {t}\n", header, *rows, ""]) for t, rows in sections.items())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
