"""Label a file or a text: `python -m cls_core.predict`."""

import argparse
import io
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from cls_core import load, load_onnx
from cls_core.data.formats.writing import write_csv
from cls_core.runtime.cli import add_inference_options, positive_int, run_command
from cls_core.runtime.errors import InputError
from cls_core.runtime.outputs import check_output_file, output_file


def _write_lines(predictions: Iterable[dict[str, Any]], file: TextIO) -> None:
    file.writelines(json.dumps(prediction, ensure_ascii=False, default=str) + "\n" for prediction in predictions)


def _write_file(predictions: Iterator[dict[str, Any]], out: Path) -> None:
    if out.suffix.lower() == ".csv":
        first = list(islice(predictions, 1))
        write_csv(out, "--out", list(first[0]) if first else ["label", "score"], chain(first, predictions))
    else:
        with output_file(out, "--out") as draft, draft.open("w", encoding="utf-8") as file:
            _write_lines(predictions, file)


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
    options = {name: getattr(arguments, name) for name in ("top_k", "min_precision", "explain")}
    is_onnx = Path(arguments.model_dir, "model.onnx").is_file()
    if is_onnx and (arguments.device not in ("auto", "cpu") or arguments.precision != "auto"):
        raise InputError("An ONNX export runs on the CPU as it was written. Leave out --device and --precision.")
    runtime = {"device": arguments.device, "precision": arguments.precision}
    model = load_onnx(arguments.model_dir) if is_onnx else load(arguments.model_dir, **runtime)
    if arguments.text:
        # Several --text options are one pair for a pair model, and separate texts otherwise.
        inputs = [arguments.text] if model.columns.is_pair else arguments.text
        predictions = iter(model.predict(inputs, **options))
    else:
        reading = {"keep": arguments.keep, "text_columns": arguments.text_column or (), "encoding": arguments.encoding}
        predictions = model.predict_file(arguments.file, **options, **reading)
    if out:
        _write_file(predictions, out)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    _write_lines(predictions, sys.stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m cls_core.predict", description="Write one JSON line for each input row, in its order."
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="a model folder, or an ONNX export")
    parser.add_argument("file", metavar="FILE", nargs="?", help="a data file, a graph folder, or - for standard input")
    parser.add_argument("--text", action="append", help="a text to label; give it twice for a pair")
    parser.add_argument("--out", metavar="FILE", help="write here; a name ending in .csv gives a table")
    parser.add_argument("--top-k", type=positive_int, metavar="K", help="add the K likeliest labels")
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="repeat this column of FILE")
    parser.add_argument("--explain", action="store_true", help="add the words that counted, and like training rows")
    add_inference_options(parser)
    run_command(parser, _main)
