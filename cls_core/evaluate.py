"""Score a model on a labelled file: `python -m cls_core.evaluate`."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from cls_core import load
from cls_core.runtime.cli import add_inference_options, run_command, say
from cls_core.runtime.terminal import format_metrics, format_table, show

if TYPE_CHECKING:
    from cls_core.models.predictor import Scores

_MAX_MATRIX_CLASSES = 30
_CONFUSIONS_SHOWN = 20


def _confusion_section(scores: Scores) -> str:
    names = [row["label"] for row in scores.per_class]
    if len(names) > _MAX_MATRIX_CLASSES:
        mistakes = [list(cell.values()) for cell in scores.confusions if cell["true"] != cell["predicted"]]
        table = format_table(["true", "predicted", "count"], mistakes[:_CONFUSIONS_SHOWN])
        return f"Largest confusions (--json has the whole confusion matrix):\n{table}"
    counts = {(cell["true"], cell["predicted"]): cell["count"] for cell in scores.confusions}
    rows = [
        [f"({number}) {show(true)}", *(counts.get((true, predicted), 0) for predicted in names)]
        for number, true in enumerate(names, start=1)
    ]
    table = format_table(["", *(f"({number})" for number in range(1, len(names) + 1))], rows)
    return f"Confusion matrix (rows are true labels, columns predicted ones):\n{table}"


def format_scores(scores: Scores) -> str:
    sections = [f"{scores.rows:,} rows: {format_metrics(scores.metrics)}"]
    if scores.per_class:
        rows = [
            [row["label"], *(f"{row[name]:.4f}" for name in ("precision", "recall", "f1")), row["support"]]
            for row in scores.per_class
        ]
        sections.append(format_table(["label", "precision", "recall", "f1", "support"], rows))
    if scores.confusions:
        sections.append(_confusion_section(scores))
    return "\n\n".join(sections)


def _main(arguments: argparse.Namespace) -> None:
    model = load(arguments.model_dir, device=arguments.device, precision=arguments.precision)
    scores = model.evaluate(
        arguments.file,
        text_columns=arguments.text_column or (),
        label_column=arguments.label_column,
        encoding=arguments.encoding,
    )
    for note in scores.notes:
        say(note)
    print(json.dumps(asdict(scores), ensure_ascii=False) if arguments.json else format_scores(scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m cls_core.evaluate", description="Score a model on labelled data.")
    parser.add_argument("model_dir", metavar="MODEL_DIR")
    parser.add_argument("file", metavar="FILE", help="a labelled file, or a graph folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    parser.add_argument("--label-column", metavar="NAME", help="if it is not named as in training")
    add_inference_options(parser)
    run_command(parser, _main)
