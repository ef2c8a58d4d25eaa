"""Pick the rows that are most worth labelling: `clstune suggest`, or the function `suggest`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core import load
from cls_core.runtime.cli import add_inference_options, command_parser, positive_int, run_command, say

if TYPE_CHECKING:
    from cls_core.prediction.suggesting import Suggestions


def suggest(
    model_dir: str | Path,
    data: Any,
    *,
    rows: int = 100,
    text_columns: Sequence[str | int] = (),
    encoding: str | None = None,
    **runtime: str,
) -> Suggestions:
    """Return the rows whose labels would teach the model most, the most useful first.

    Args:
        model_dir: The folder of a text model that predicts labels.
        data: The unlabelled texts: a file in any data format, a DataFrame or a Dataset.
        rows: How many to return.
        text_columns: The columns with the text. Left out, those of the training.
        encoding: The file's encoding. Left out, it is detected.
        runtime: `device` and `precision`, as in `cls_core.load`.
    """
    from cls_core.data.frames import as_path
    from cls_core.prediction.suggesting import rank_for_labelling

    model = load(model_dir, **runtime)
    with as_path(data) as path:
        return rank_for_labelling(model, model.source(path, text_columns, encoding), rows)


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.data.formats.writing import check_csv_file, write_csv

    check_csv_file(out := Path(arguments.out), "--out", arguments.file)
    options = {name: getattr(arguments, name) for name in ("rows", "encoding", "device", "precision")}
    found = suggest(arguments.model_dir, arguments.file, text_columns=arguments.text_column or (), **options)
    write_csv(out, "--out", found.columns, found.rows)
    for note in found.notes:
        say(note)
    say(f"Wrote {len(found.rows):,} row(s). Fill in their labels, and train with --set 'data.train=[OLD, {out}]'.")


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.suggest",
        "Write the unlabelled rows that are most worth labelling.",
        "model inbox.csv --rows 200 --out to_label.csv",
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR")
    parser.add_argument("file", metavar="FILE", help="unlabelled texts, or - for standard input")
    parser.add_argument("--rows", type=positive_int, default=100, metavar="N", help="how many; default: 100")
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="a CSV file, with an empty label column to fill in"
    )
    add_inference_options(parser)
    run_command(parser, _main)
