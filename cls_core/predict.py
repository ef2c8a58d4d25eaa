"""Label a file or a text: `clstune predict`."""

import argparse
import io
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from cls_core import load, load_onnx
from cls_core.data.formats.writing import write_csv
from cls_core.runtime.cli import (
    add_decision_options,
    add_inference_options,
    command_parser,
    positive_int,
    run_command,
    say,
)
from cls_core.runtime.errors import InputError, listing
from cls_core.runtime.outputs import check_output_file, output_file
from cls_core.runtime.terminal import show

_LABELS_SHOWN = 8


def _write_lines(predictions: Iterable[dict[str, Any]], file: TextIO) -> None:
    file.writelines(json.dumps(prediction, ensure_ascii=False, default=str) + "\n" for prediction in predictions)


def _write_file(predictions: Iterator[dict[str, Any]], out: Path) -> None:
    if out.suffix.lower() == ".csv":
        first = list(islice(predictions, 1))
        write_csv(out, "--out", list(first[0]) if first else ["label", "score"], chain(first, predictions))
    else:
        with output_file(out, "--out") as draft, draft.open("w", encoding="utf-8") as file:
            _write_lines(predictions, file)


def _summed_up(predictions: Iterator[dict[str, Any]], has_classes: bool) -> Iterator[dict[str, Any]]:
    """The same predictions, after the last of which it says what they came to."""
    labels, unanswered, count = Counter[Any](), Counter[str](), 0
    for prediction in predictions:
        count, label = count + 1, prediction["label"]
        if label is None:
            is_declined = prediction.get("guess") is not None and prediction.get("reason")
            unanswered[f"declined as {prediction['reason']}" if is_declined else "without a text"] += 1
        elif has_classes:
            labels.update(label or ["no label"] if isinstance(label, list) else [label])
        yield prediction
    mix = listing([f"{show(label)} {rows / count:.1%}" for label, rows in labels.most_common()], _LABELS_SHOWN)
    parts = [f"{count - unanswered.total():,} answered", *(f"{rows:,} {why}" for why, rows in unanswered.most_common())]
    say(f"{count:,} row(s): {', '.join(parts)}." + f" Labels: {mix}." * bool(mix))


def _main(arguments: argparse.Namespace) -> None:
    if (arguments.file is None) == (arguments.text is None):
        raise InputError("Give either FILE (- for standard input) or --text TEXT.")
    out = Path(arguments.out) if arguments.out else None
    if out:
        check_output_file(out, "--out", arguments.file)
        if out.suffix.lower() in (".tsv", ".xlsx", ".parquet"):
            raise InputError(f"--out {out}: predictions are written as .jsonl or .csv. Use one of those names.")
    if arguments.keep and arguments.text:
        raise InputError("--keep repeats a column of FILE, and --text has none. Leave out one of them.")
    options = {name: getattr(arguments, name) for name in ("top_k", "min_precision", "min_recall", "explain")}
    is_onnx = Path(arguments.model_dir, "model.onnx").is_file()
    if is_onnx and (arguments.device not in ("auto", "cpu") or arguments.precision != "auto"):
        raise InputError("An ONNX export runs on the CPU as it was written. Leave out --device and --precision.")
    runtime = {"device": arguments.device, "precision": arguments.precision}
    model = load_onnx(arguments.model_dir) if is_onnx else load(arguments.model_dir, **runtime)
    for note in model.rule(arguments.min_precision, arguments.min_recall).notes:
        say(note)
    if arguments.text:
        # Several --text options are one row for a model of pairs or with attributes, and separate texts otherwise.
        inputs = [arguments.text] if model.columns.is_pair or model.columns.attributes else arguments.text
        predictions = iter(model.predict(inputs, **options))
    else:
        reading = {"keep": arguments.keep, "text_columns": arguments.text_column or (), "encoding": arguments.encoding}
        predictions = _summed_up(model.predict_file(arguments.file, **options, **reading), bool(model.problem.names))
    if out:
        _write_file(predictions, out)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    _write_lines(predictions, sys.stdout)


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.predict",
        "Write one JSON line for each input row, in its order.",
        'model --text "Where is my parcel?"',
        "model new.csv --keep id --out routed.csv",
        "model new.csv --min-recall abuse=0.9",
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a model folder, or an ONNX export")
    parser.add_argument("file", metavar="FILE", nargs="?", help="a data file, a graph folder, or - for standard input")
    parser.add_argument("--text", action="append", help="a text to label; give it twice for a pair")
    parser.add_argument("--out", metavar="FILE", help="write here; a name ending in .csv gives a table")
    parser.add_argument("--top-k", type=positive_int, metavar="K", help="add the K likeliest labels")
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="repeat this column of FILE")
    parser.add_argument("--explain", action="store_true", help="add the words that counted, and like training rows")
    add_decision_options(parser)
    add_inference_options(parser)
    run_command(parser, _main)
