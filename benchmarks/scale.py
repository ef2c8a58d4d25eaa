"""How time, memory and disk grow with rows, nodes and trials: `python -m benchmarks.scale rows graph trials`."""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generated_graph import write_graph
from benchmarks.harness import ENCODER, ROOT, Figure, isolated, report
from cls_core.config.files import load_config


def _write_rows(path: Path, count: int) -> None:
    lines = (ROOT / "search_spaces/samples/tickets/train.csv").read_text().replace('"', "").splitlines()
    words = np.array([word for line in lines for word in line.split(",", 2)[2].split()])
    words = np.char.replace(words, ",", "")
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("text,label,customer\n")
        for row in range(count):
            file.write(f"{' '.join(words[random.integers(len(words), size=10)])},class {row % 20},c{row // 3}\n")


def prepare(data: str, task: str) -> dict[str, Any]:
    """Everything before training: reading, checking, splitting, and tokenizing or finding contexts."""
    from cls_core.runs.training_run import prepared
    from cls_core.tasks.catalogue import task_for
    from cls_core.tasks.text.backbone import load_backbone

    config = load_config(None, {"task": task, **({"data.group": "customer"} if task == "text" else {})}, data)
    # Imports and the tokenizer cost the same at any size, and would flatter the ratio.
    task_for(config)
    if task == "text":
        model = config.replace({"model.name": ENCODER}).model
        load_backbone(model).build_encoder(model)
    started = time.perf_counter()
    prepared(config)
    return {"seconds": time.perf_counter() - started}


def _growth(task: str, write: Any, small: int, rounds: int, most_times: float, most_mb: float) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder, f"{size}.csv" if task == "text" else str(size)) for size in (small, 10 * small)}
        for size, path in paths.items():
            write(path, size)
        found = [[isolated(prepare, data=str(path), task=task) for path in paths.values()] for _ in range(rounds)]
    first, second = (statistics.median(result["seconds"] for result in runs) for runs in zip(*found, strict=True))
    name = f"Preparing {10 * small:,} {'rows' if task == 'text' else 'nodes'}"
    yield Figure(f"{name}, over a tenth", second / first, f"{second:.1f} against {first:.1f} s", at_most=most_times)
    yield Figure(f"{name}, peak MB", max(large["peak_mb"] for _, large in found), at_most=most_mb)


def rows() -> Iterator[Figure]:
    return _growth("text", _write_rows, 100_000, rounds=3, most_times=11, most_mb=2000)


def graph() -> Iterator[Figure]:
    return _growth("graph", write_graph, 20_000, rounds=1, most_times=15, most_mb=4000)


def _disk_mb(folder: Path) -> float:
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            sizes[path.stat().st_ino] = path.stat().st_size
    return sum(sizes.values()) / 1e6


def many_trials(count: int) -> dict[str, Any]:
    import psutil

    from tests.tiny import write_encoder, write_texts
    from tune.search import search

    write_encoder(Path("encoder"))
    write_texts(Path("data"))
    Path("space.yaml").write_text(
        "base: {data: {path: data}, model: {name: ./encoder}, train: {epochs: 2}}\n"
        "space: {train.lr: {low: 1e-4, high: 1e-1, log: true}, model.dropout: {low: 0, high: 0.5}}\n"
        "search: {confirm: false}\n"
    )
    samples, driver = [], psutil.Process()

    def watch() -> None:
        while True:
            with suppress(psutil.Error, ValueError, OSError):
                workers = [p for p in driver.children(recursive=True) if p.name().startswith("ray::")]
                memory = max(worker.memory_info().rss for worker in workers) / 1e6
                samples.append((time.time(), sum(driver.cpu_times()[:2]), memory, _disk_mb(Path("mlruns"))))
            time.sleep(1)

    threading.Thread(target=watch, daemon=True).start()
    ends = sorted(trial.outcome.recorded for trial in search("space.yaml", trials=count).trials)
    clock, cpu, memory, disk = np.array(samples).T

    def during(first: int, last: int) -> dict[str, float]:
        inside = (clock >= ends[first]) & (clock <= ends[last])
        return {
            "driver CPU seconds a trial": np.diff(np.interp([ends[first], ends[last]], clock, cpu))[0] / (last - first),
            "wall seconds a trial": (ends[last] - ends[first]) / (last - first),
            "worker MB": statistics.median(memory[inside]),
        }

    return {"early": during(count // 10, 3 * count // 10), "late": during(4 * count // 5, count - 1), "disk": max(disk)}


def trials() -> Iterator[Figure]:
    found = isolated(many_trials, count=500)
    for name, early in found["early"].items():
        late = found["late"][name]
        limit = 1.1 if name == "worker MB" else 1.5
        yield Figure(
            f"Trials 400-500 over 50-150: {name}", late / early, f"{late:.3g} against {early:.3g}", None, limit
        )
    yield Figure("Most MB on disk during 500 trials", found["disk"], at_most=20)


PARTS = {part.__name__: part for part in (rows, graph, trials)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    report(figure for name in parser.parse_args().parts for figure in PARTS[name]())
