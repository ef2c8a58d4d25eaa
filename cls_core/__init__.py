"""Trains, scores and runs one model. Importing the package loads no heavy library."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from cls_core.runtime.errors import InputError, WorkFailed

if TYPE_CHECKING:
    from cls_core.models.predictor import Predictor

__version__ = "0.2.0"
__all__ = ["InputError", "WorkFailed", "load"]


def load(model_dir: str | Path, *, device: str = "auto", precision: str = "auto") -> Predictor:
    """Open a model folder for prediction. Nothing is downloaded."""
    from cls_core.models.predictor import Predictor

    return Predictor(Path(model_dir), device=device, precision=precision)
