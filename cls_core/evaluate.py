"""Score a model on a labelled file: `clstune evaluate`."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from cls_core import load
from cls_core.runtime.cli import add_decision_options, add_inference_options, command_parser, run_command, say
from cls_core.runtime.errors import InputError
from cls_core.runtime.terminal import format_metrics, format_table, show, where_defined

if TYPE_CHECKING:
    from cls_core.prediction.comparing import Comparison
    from cls_core.prediction.predictor import Scores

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


def _slice_section(slices: list[dict[str, Any]], metric: str | None) -> str:
    further = [name for name in ("precision", "recall") if name in slices[0]]
    rows = [
        [
            *(row["value"], row["rows"], f"{row['score']:.4f}", "{:.3f} to {:.3f}".format(*row["interval"])),
            *(f"{row[name]:.4f}" for name in further),
            "clearly worse" * row["worse"],
        ]
        for row in slices
    ]
    titles = ["value", "rows", metric, "95% interval", *(f"{name} of {slices[0]['label']}" for name in further), ""]
    return format_table(titles, rows)


def format_scores(scores: Scores) -> str:
    sections = [f"{scores.rows:,} rows: {format_metrics(scores.metrics, scores.baseline)}"]
    if scores.accepted:
        precision = scores.accepted["precision"]
        right = "" if precision is None else f", with a precision of {precision:.4f}"
        sections[0] += f"\nAccepted: {scores.accepted['coverage']:.1%} of the rows{right}"
    if scores.per_class:
        rows = [
            [
                row["label"],
                *("" if row[name] is None else f"{row[name]:.4f}" for name in ("precision", "recall", "f1")),
                row["support"],
            ]
            for row in map(where_defined, scores.per_class)
        ]
        sections.append(format_table(["label", "precision", "recall", "f1", "support"], rows))
    if scores.confusions:
        sections.append(_confusion_section(scores))
    if scores.slices:
        sections.append(_slice_section(scores.slices, scores.metric))
    return "\n\n".join(sections)


def format_comparison(found: Comparison, other: str) -> str:
    line = f"Against {other}, on {found.rows:,} rows: {found.describe()}"
    rows = [
        [m["label"], f"{m['f1']:.4f}", f"{m['other_f1']:.4f}", m["support"]] for m in found.moved[:_CONFUSIONS_SHOWN]
    ]
    moved = f"\nThe classes that moved:\n{format_table(['label', 'f1', 'other f1', 'support'], rows)}" if rows else ""
    return line + moved


def _main(arguments: argparse.Namespace) -> None:
    if arguments.against and arguments.file == "-":
        raise InputError("--against reads the rows for each model, so it needs a file and not standard input.")
    names = ("min_precision", "min_recall", "metric", "by", "against", "label_column", "encoding")
    options = {name: getattr(arguments, name) for name in names}
    model = load(arguments.model_dir, device=arguments.device, precision=arguments.precision)
    scores = model.evaluate(arguments.file, text_columns=arguments.text_column or (), **options)
    for note in [*scores.notes, *(scores.against.notes if scores.against else [])]:
        say(note)
    found, sections = {k: v for k, v in asdict(scores).items() if v is not None}, [format_scores(scores)]
    sections += [format_comparison(scores.against, arguments.against)] if scores.against else []
    print(json.dumps(found, ensure_ascii=False) if arguments.json else "\n\n".join(sections))


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.evaluate",
        "Score a model on labelled data.",
        "model test.csv",
        "model test.csv --by channel --metric macro_f1",
        "model test.csv --against old_model",
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR")
    parser.add_argument("file", metavar="FILE", help="a labelled file, or a graph folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of tables")
    parser.add_argument("--label-column", metavar="NAME", help="if it is not named as in training")
    parser.add_argument("--against", metavar="OTHER_MODEL", help="also give the paired difference to this model")
    parser.add_argument("--by", metavar="COLUMN", help="also score the rows of each value of this column")
    parser.add_argument("--metric", metavar="NAME", help="a metric to add and to slice by; your own is module:function")
    add_decision_options(parser)
    add_inference_options(parser)
    run_command(parser, _main)
