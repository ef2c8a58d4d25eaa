"""Runs each measurement in a process of its own, so that caches and peak memory are not shared."""

import importlib
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def isolated(function: Callable[..., dict[str, Any]], **arguments: Any) -> dict[str, Any]:
    """The function's result, with the process's `wall_seconds` and `peak_mb`. It runs in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            __name__,
            function.__module__,
            function.__name__,
            json.dumps(arguments),
        ]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "MLFLOW_DISABLE_TELEMETRY": "true"}
        environment.pop("MLFLOW_TRACKING_URI", None)
        started = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            raise RuntimeError(f"{function.__name__} failed:\n{done.stderr[-4000:]}")
        return {**json.loads((Path(folder) / "result.json").read_text()), "wall_seconds": seconds}


def hardware() -> str:
    import torch

    from cls_core.training.device import choose_device, native_precision

    device = choose_device("auto")
    name = (
        torch.cuda.get_device_name() if device.type == "cuda" else platform.processor() or platform.machine()
    )
    return f"{name}, {os.cpu_count()} cores, native precision {native_precision(device)}, torch {torch.__version__}"


if __name__ == "__main__":
    module, name, encoded = sys.argv[1:]
    result = getattr(importlib.import_module(module), name)(**json.loads(encoded))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    Path("result.json").write_text(json.dumps({**result, "peak_mb": peak}))
