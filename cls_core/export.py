"""Write a model for other runtimes: `python -m cls_core.export`, or the functions `export_onnx` and `export_hf`."""

import argparse
from pathlib import Path

from cls_core.runtime.cli import run_command
from cls_core.runtime.errors import InputError
from cls_core.runtime.outputs import output_folder


def export_onnx(
    model_dir: str | Path,
    out: str | Path,
    *,
    int8: bool = False,
    data: str | Path | None = None,
    min_precision: float | None = None,
) -> Path:
    """Write `model.onnx`, `tokenizer.json` and `labels.json`, for onnxruntime.

    Args:
        model_dir: A text model's folder.
        out: A new or empty folder.
        int8: Store the encoder in 8 bits, and print what that changed on held-out rows.
        data: Labelled rows to check int8 on. Left out, the model's own.
        min_precision: Give the graph a second output, `accepted`, as `predict` would decide it.
    """
    from cls_core.exports.onnx_running import require_packages

    require_packages("onnx", "onnxruntime", "onnxscript")
    with output_folder(Path(out), "--onnx") as draft:
        from cls_core.exports.onnx_export import Exportable, write_onnx
        from cls_core.exports.quantising import check_rows, quantise

        model = Exportable(Path(model_dir))
        rows = check_rows(model, data) if int8 else None
        write_onnx(model, draft, min_precision)
        if rows:
            print(quantise(model, draft, rows).describe())
    return Path(out)


def export_hf(model_dir: str | Path, out: str | Path) -> Path:
    """Write a folder that `SentenceTransformer` and `AutoModel` load, with a model card.

    Args:
        model_dir: A text model's folder.
        out: A new or empty folder.
    """
    with output_folder(Path(out), "--hf") as draft:
        from cls_core.exports.hf_export import write_hf

        write_hf(Path(model_dir), draft)
    return Path(out)


def _main(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("int8", "data", "min_precision")}
    if (arguments.hf and any(options.values())) or (arguments.data and not arguments.int8):
        raise InputError("--int8 and --min-precision go with --onnx, and --data goes with --int8.")
    model = arguments.model_dir
    print(export_hf(model, arguments.hf) if arguments.hf else export_onnx(model, arguments.onnx, **options))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m cls_core.export", description="Write a text model that runs without clstune."
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--onnx", metavar="DIR", help="a new or empty folder, for onnxruntime")
    target.add_argument("--hf", metavar="DIR", help="a new or empty folder, for sentence-transformers and transformers")
    parser.add_argument("--int8", action="store_true", help="8-bit weights, unless they lose more than a point")
    parser.add_argument("--data", metavar="FILE", help="labelled rows to check int8 on; default: the model's own")
    parser.add_argument("--min-precision", type=float, metavar="P", help="add the output `accepted`, as in predict")
    run_command(parser, _main)
