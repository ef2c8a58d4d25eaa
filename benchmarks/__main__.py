"""Runs clstune and transformers side by side on a data folder: `make bench DATA=FOLDER`."""

import argparse
import statistics
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import ours, peer
from benchmarks.harness import ENCODER, Figure, isolated, report

Options = argparse.Namespace


def _job(options: Options) -> dict[str, Any]:
    return {"data": str(options.data.resolve()), "model": options.model, "max_len": options.max_len}


def train(options: Options) -> Iterator[Figure]:
    from cls_core.runtime.device import choose_device, native_precision

    job = {**_job(options), "batch_size": options.batch_size, "steps": options.steps, "fp32": options.fp32}
    # In turns, so that a machine's slow spell hits all three.
    rounds = [
        {
            "ours": isolated(ours.train, **job, whole=not options.steps_only),
            "tuned": isolated(peer.train, **job, tuned=True),
            "default": isolated(peer.train, **job, tuned=False),
        }
        for _ in range(options.rounds)
    ]
    speed, peak = (
        {side: statistics.median(found[side][measure] for found in rounds) for side in rounds[0]}
        for measure in ("examples_per_second", "peak_mb")
    )
    has_bf16 = native_precision(choose_device("auto")) == "bf16" and not options.fp32
    for side, must in (("tuned", 1.6), ("default", 5 if has_bf16 else 2.5)):
        detail = f"{speed['ours']:.3g} against {speed[side]:.3g} examples/s"
        yield Figure(f"Throughput over the {side} Trainer", speed["ours"] / speed[side], detail, at_least=must)
    detail = f"{peak['ours']:,.0f} against {peak['tuned']:,.0f} MB"
    yield Figure("Peak memory over the tuned Trainer", peak["ours"] / peak["tuned"], detail, at_most=1)


def attacks(options: Options) -> Iterator[Figure]:
    costs = isolated(ours.attacks, **_job(options))
    yield Figure("FGM step over a plain step", costs["fgm"], at_most=2.0)
    yield Figure("3-step PGD over a plain step", costs["pgd"], at_most=3.5)


def predict(options: Options) -> Iterator[Figure]:
    mine, theirs = (isolated(side.predict, **_job(options))["texts_per_second"] for side in (ours, peer))
    yield Figure("Prediction speed over a pipeline", mine / theirs, f"{mine:.0f} against {theirs:.0f} texts/s", 2)


def search(options: Options) -> Iterator[Figure]:
    if not find_spec("ray"):
        yield Figure("Search", float("nan"), "not run: Ray is not installed")
        return
    mine, theirs = (isolated(side.search, **_job(options), trials=12) for side in (ours, peer))
    detail = " against ".join(f"{r['wall_seconds']:.0f} s (test {r['test_accuracy']:.1%})" for r in (mine, theirs))
    yield Figure("Search time over the peer's", mine["wall_seconds"] / theirs["wall_seconds"], detail)
    yield Figure("Seconds between trials on a worker", mine["gap"], "median", at_most=1.5)


def accuracy(options: Options) -> Iterator[Figure]:
    data = _job(options)["data"]
    fast, plain = (
        statistics.fmean(isolated(ours.accuracy, data=data, seed=seed, fast=fast)["test_accuracy"] for seed in range(3))
        for fast in (True, False)
    )
    detail = f"{fast:.2%} against {plain:.2%}, mean of 3 seeds"
    yield Figure("Test points over the plain fp32 path", 100 * (fast - plain), detail, at_least=-0.5)


def profile(options: Options) -> Iterator[Figure]:
    for name, share in isolated(ours.profile, **_job(options))["shares"].items():
        yield Figure(f"Percent of a step in {name}", 100 * share)


def compiled(options: Options) -> Iterator[Figure]:
    found = isolated(ours.compiled, **_job(options), steps=options.steps)
    yield Figure("Speed under torch.compile", found["speed_ratio"], f"first steps: {found['start_up_seconds']:.0f} s")


PARTS = {part.__name__: part for part in (train, attacks, predict, search, accuracy, profile, compiled)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="single-label text; search and accuracy need a test split")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=["train", "attacks", "predict", "search"])
    parser.add_argument("--model", default=ENCODER)
    parser.add_argument("--max-len", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=25, help="timed steps; whole epochs are fairest")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps-only", action="store_true", help="no probe or evaluation on our side")
    parser.add_argument("--fp32", action="store_true", help="both sides train as if the machine had no bf16")
    arguments = parser.parse_args()
    report(figure for name in arguments.only for figure in PARTS[name](arguments))
