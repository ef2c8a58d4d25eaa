"""Train one model: `clstune train`, or the function `train`."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core.runtime.cli import add_set_option, command_parser, run_command, say

if TYPE_CHECKING:
    from cls_core.runs.training_run import Trained


def train(
    config: str | Path | Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    out: str | Path = "model",
    overrides: Mapping[str, Any] | None = None,
) -> Trained:
    """Train one model. Called again, it resumes the training, or just returns it.

    Args:
        config: A run config, as a file or a dict. Left out, every key has its default.
        data: A path, a DataFrame, a Dataset, or a dict of the last two by split. It replaces the config's data.
        out: The model folder.
        overrides: Settings to change, by dotted or nested key.
    """
    from cls_core.config.files import load_config
    from cls_core.data.frames import as_path, is_path

    with as_path(data) as path:
        # First without the heavy imports, so that a mistyped key is named at once.
        run_config = load_config(config, overrides, path)

        from cls_core.runs.training_run import defaults_in, prepared, run_training

        if defaults := defaults_in(Path(out)):
            run_config = load_config(config, overrides, path, defaults)
        run_config, dataset = prepared(run_config, keeps_path=is_path(data))
    return run_training(run_config, dataset, Path(out))


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.config.files import parse_assignments

    overrides = parse_assignments(arguments.set)
    trained = train(arguments.config, data=arguments.data, out=arguments.out, overrides=overrides)
    for line in trained.score_lines():
        print(line)
    print(f"speed: {trained.metrics['examples_per_second']:,.0f} examples/s")
    print(f"model: {trained.folder}")
    say(f"Next: clstune predict {shlex.quote(str(trained.folder))} FILE")


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.train",
        "Train one model. The same command resumes it.",
        "--data tickets.csv --out model",
        "--config mlruns/studies/STUDY/best_config.yaml --set train.epochs=3",
    )
    parser.add_argument("--config", metavar="FILE", help="a run config, such as a study's best_config.yaml")
    parser.add_argument("--data", metavar="PATH", help="one file, or a folder of splits")
    parser.add_argument("--out", metavar="DIR", default="model", help="the model folder (default: model)")
    add_set_option(parser)
    run_command(parser, _main)
