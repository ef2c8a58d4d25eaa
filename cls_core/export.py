"""Write a model in the ONNX format: `python -m cls_core.export`, or the function `export_onnx`."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from cls_core.runtime.cli import run_command
from cls_core.runtime.errors import InputError
from cls_core.runtime.files import replacing


def export_onnx(model_dir: str | Path, out: str | Path) -> Path:
    """Write `model.onnx`, `tokenizer.json` and `labels.json` to a new or empty folder."""
    out = Path(out)
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError('ONNX export needs the `onnx` extra. In the clone, run: pip install ".[onnx]"')
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds something. Choose another --onnx folder; nothing was changed.")

    from cls_core.models.onnx_export import write_onnx

    with replacing(out.resolve()) as draft:
        draft.mkdir()
        write_onnx(Path(model_dir), draft)
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m cls_core.export", description="Write a text model that onnxruntime runs without clstune."
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR")
    parser.add_argument("--onnx", required=True, metavar="DIR", help="a new or empty folder")
    run_command(parser, lambda arguments: print(export_onnx(arguments.model_dir, arguments.onnx)))
