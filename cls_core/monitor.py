"""Check whether new traffic looks like the held-out rows: `clstune monitor`, or the function `monitor`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core import load
from cls_core.runtime.cli import add_inference_options, command_parser, run_command, say
from cls_core.runtime.terminal import format_table, show

if TYPE_CHECKING:
    from cls_core.prediction.monitoring import Drift

_LABELS_SHOWN, _TEXT_CHARACTERS = 10, 90


def monitor(
    model_dir: str | Path,
    data: Any,
    *,
    text_columns: Sequence[str | int] = (),
    encoding: str | None = None,
    **runtime: str,
) -> Drift:
    """Compare the model's predictions on new rows with those on its held-out rows.

    Args:
        model_dir: The folder of a model that predicts labels.
        data: A file in any data format, a DataFrame or a Dataset. It needs no labels.
        text_columns: The columns with the text. Left out, those of the training.
        encoding: The file's encoding. Left out, it is detected.
        runtime: `device` and `precision`, as in `cls_core.load`.
    """
    from cls_core.data.frames import as_path
    from cls_core.prediction.monitoring import measure_drift

    model = load(model_dir, **runtime)
    with as_path(data) as path:
        return measure_drift(model, model.source(path, text_columns, encoding))


def format_drift(found: Drift) -> str:
    verdict = "The traffic has changed." if found.drifted else "No change stands out from chance."
    figures = {"unfamiliar": found.unfamiliar, "confidence": found.confidence, "accuracy, estimated": found.accuracy}
    rows = [[name, f"{figure['now']:.1%}", f"{figure['held_out']:.1%}", ""] for name, figure in figures.items()]
    rows += [
        [f"label {show(row['label'])}", f"{row['now']:.1%}", f"{row['held_out']:.1%}", "changed" * row["changed"]]
        for row in found.labels[:_LABELS_SHOWN]
    ]
    sections = [
        "\n  ".join([f"{found.rows:,} rows. {verdict}", *map(show, found.alarms)]),
        format_table(["", "now", "held out", ""], rows),
    ]
    if found.drifted:
        sections[-1] += (
            "\nThe estimate is too high where rows belong to no class. Label some of them: see clstune suggest."
        )
    if examples := [[example["label"], example["text"][:_TEXT_CHARACTERS]] for example in found.examples]:
        sections.append(f"The least familiar rows:\n{format_table(['predicted', 'text'], examples)}")
    return "\n\n".join(sections)


def _main(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("encoding", "device", "precision")}
    found = monitor(arguments.model_dir, arguments.file, text_columns=arguments.text_column or (), **options)
    for note in found.notes:
        say(note)
    print(json.dumps(asdict(found), ensure_ascii=False) if arguments.json else format_drift(found))


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.monitor",
        "Check whether new texts look like the model's held-out rows.",
        "model this_week.csv",
        "model this_week.csv --json",
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR")
    parser.add_argument("file", metavar="FILE", help="new texts, or - for standard input; labels are not read")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    add_inference_options(parser)
    run_command(parser, _main)
