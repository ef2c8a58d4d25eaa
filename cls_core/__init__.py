"""Trains, scores and runs one model. Importing the package loads no heavy library."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from cls_core.runtime.errors import InputError, WorkFailed

if TYPE_CHECKING:
    from cls_core.exports.onnx_running import OnnxPredictor
    from cls_core.prediction.predictor import Predictor

__version__ = "0.3.0"
__all__ = ["InputError", "WorkFailed", "load", "load_onnx"]


def load(model_dir: str | Path, *, device: str = "auto", precision: str = "auto") -> Predictor:
    """Open a model folder for prediction. Nothing is downloaded.

    Args:
        model_dir: A folder that `train`, `distill` or a search wrote.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a usable CUDA card, and otherwise the CPU.
        precision: `fp32`, `bf16` or `fp16`. `auto` takes the training's where that is native, and otherwise fp32.
    """
    from cls_core.prediction.predictor import Predictor

    return Predictor(Path(model_dir), device=device, precision=precision)


def load_onnx(export_dir: str | Path) -> OnnxPredictor:
    """Open an ONNX export for prediction on the CPU, without torch.

    Args:
        export_dir: A folder that `export --onnx` wrote.
    """
    from cls_core.exports.onnx_running import OnnxPredictor

    return OnnxPredictor(Path(export_dir))
