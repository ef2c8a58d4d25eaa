"""The test score that the default search delivers, beside its peers': `make bench-quality DATA=FOLDER`.

FOLDER holds one folder for each task, with train.csv and test.csv (`text,label`).
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, hardware, isolated, peer_python
from cls_core.runtime.allocator import tune_memory

_PEERS = {"setfit": "setfit", "autointent": "autointent[sentence-transformers]"}
_SHORT_BUDGET = 30
# A row of the table: for each task, the test accuracy and the seconds that it took.
Row = dict[str, tuple[float, float]]


def default_search(data: str, overrides: dict[str, Any], keep: str | None) -> dict[str, Any]:
    from tune.search import search

    tune_memory()  # as the command does
    if keep:
        Path(keep).mkdir(parents=True, exist_ok=True)
        os.chdir(keep)
    result = search("bert_cls.yaml", data=data, overrides=overrides)
    return {"accuracy": result.test["accuracy"], "base": (result.base_test or {}).get("accuracy")}


def untuned(data: str) -> dict[str, Any]:
    from cls_core.train import train

    return {"accuracy": train(data=data).metrics["test"]["accuracy"]}


def _run_peer(python: Path, peer: str, task: Path, seconds: float) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, ROOT / "benchmarks/quality_peers.py", peer, task, str(seconds)]
        started, environment = time.perf_counter(), {**os.environ, "XDG_CACHE_HOME": folder}
        environment.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{peer} failed:\n{done.stderr[-4000:]}")
    return float(done.stdout.split()[-1]), time.perf_counter() - started


def rows(tasks: list[Path], parts: list[str], keep: Path | None) -> Iterator[tuple[str, Row]]:
    """The peers get the time of the last search that ran, task by task."""
    seconds = dict.fromkeys(tasks, float(_SHORT_BUDGET))
    if "untuned" in parts:
        found = {task.name: isolated(untuned, data=str(task)) for task in tasks}
        yield "`cls_core.train`, untuned", {name: (run["accuracy"], run["wall_seconds"]) for name, run in found.items()}
    for part, overrides in (("short", {"search.time_budget": _SHORT_BUDGET}), ("default", {})):
        if part in parts:
            folder = keep and str(keep.resolve() / part)
            runs = {task: isolated(default_search, data=str(task), overrides=overrides, keep=folder) for task in tasks}
            title = f"Search with `time_budget={_SHORT_BUDGET}s`" if overrides else "Default search"
            yield title, {task.name: (run["accuracy"], run["wall_seconds"]) for task, run in runs.items()}
            if not overrides:
                seconds = {task: run["wall_seconds"] for task, run in runs.items()}
                yield "Its base, refitted", {task.name: (run["base"], 0) for task, run in runs.items()}
    for peer in (peer for peer in _PEERS if peer in parts):
        if python := peer_python(peer, _PEERS[peer]):
            yield peer, {task.name: _run_peer(python, peer, task, seconds[task]) for task in tasks}


if __name__ == "__main__":
    choices = ["untuned", "short", "default", *_PEERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    parser.add_argument("--keep", type=Path, help="leave the studies in this folder")
    arguments = parser.parse_args()
    folders = sorted(path.parent.resolve() for path in arguments.data.glob("*/train.csv"))
    if not folders:
        parser.error(f"{arguments.data} has no folder with a train.csv")
    titles = ["", *(folder.name for folder in folders), "Mean", "Seconds a task"]
    print(f"{hardware()}\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    for name, row in rows(folders, arguments.only, arguments.keep):
        scores, times = zip(*row.values(), strict=True)
        cells = [f"{100 * score:.1f}" for score in (*scores, statistics.fmean(scores))]
        print(f"| {name} | {' | '.join(cells)} | {round(statistics.fmean(times)) or ''} |", flush=True)
