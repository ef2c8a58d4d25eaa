"""Write a model for other runtimes: `clstune export`, or the functions `export_onnx` and `export_hf`."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cls_core.runtime.cli import add_decision_options, command_parser, run_command, say
from cls_core.runtime.errors import InputError
from cls_core.runtime.outputs import output_folder

if TYPE_CHECKING:
    from cls_core.exports.onnx_export import Exportable
    from cls_core.scoring.acceptance import Recalls


def _exportable(folder: str | Path, min_precision: float | None, min_recall: Recalls | None) -> Exportable:
    from cls_core.exports.onnx_export import Exportable

    model = Exportable(Path(folder), min_precision, min_recall)
    for note in model.rule.notes:
        say(note)
    return model


def export_onnx(
    model_dir: str | Path,
    out: str | Path,
    *,
    int8: bool = False,
    data: str | Path | None = None,
    min_precision: float | None = None,
    min_recall: Recalls | None = None,
) -> Path:
    """Write `model.onnx`, `tokenizer.json` and `labels.json`, for onnxruntime. The folder is an MLflow model too.

    Args:
        model_dir: A text model's folder.
        out: A new or empty folder.
        int8: Store the encoder in 8 bits, and print what that changed on held-out rows.
        data: Labelled rows to check int8 on. Left out, the model's own.
        min_precision: Give the graph a second output, `accepted`, as `predict` would decide it.
        min_recall: Build a least recall into the scores, as in `{"abuse": 0.9}`.
    """
    from cls_core.exports.onnx_running import require_packages

    require_packages("onnx", "onnxruntime", "onnxscript")
    with output_folder(Path(out), "--onnx") as draft:
        from cls_core.exports.mlflow_export import make_servable
        from cls_core.exports.onnx_export import write_onnx
        from cls_core.exports.quantising import check_rows, quantise

        model = _exportable(model_dir, min_precision, min_recall)
        rows = check_rows(model, data) if int8 else None
        write_onnx(model, draft)
        if rows:
            print(quantise(model, draft, rows).describe())
        make_servable(draft, model.description, model.rule.notes)
    return Path(out)


def export_hf(model_dir: str | Path, out: str | Path, *, min_recall: Recalls | None = None) -> Path:
    """Write a folder that `SentenceTransformer` and `AutoModel` load, with a model card.

    Args:
        model_dir: A text model's folder.
        out: A new or empty folder.
        min_recall: Build a least recall into the logits, as in `{"abuse": 0.9}`.
    """
    with output_folder(Path(out), "--hf") as draft:
        from cls_core.exports.hf_export import write_hf

        write_hf(_exportable(model_dir, None, min_recall), draft)
    return Path(out)


def _main(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("int8", "data", "min_precision")}
    if (arguments.hf and any(options.values())) or (arguments.data and not arguments.int8):
        raise InputError("--int8 and --min-precision go with --onnx, and --data goes with --int8.")
    export = (
        partial(export_hf, out=arguments.hf) if arguments.hf else partial(export_onnx, out=arguments.onnx, **options)
    )
    print(export(arguments.model_dir, min_recall=arguments.min_recall))


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.export",
        "Write a text model that runs without clstune.",
        "model --onnx exported --int8",
        "model --hf portable",
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--onnx", metavar="DIR", help="a new or empty folder, for onnxruntime")
    target.add_argument("--hf", metavar="DIR", help="a new or empty folder, for sentence-transformers and transformers")
    parser.add_argument("--int8", action="store_true", help="8-bit weights, unless they lose more than a point")
    parser.add_argument("--data", metavar="FILE", help="labelled rows to check int8 on; default: the model's own")
    add_decision_options(parser)
    run_command(parser, _main)
