"""What a pool, `suggest` and the forecast are worth, with hidden labels: `python -m benchmarks.unlabelled DATA`."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import Figure, isolated, report
from benchmarks.quality import default_search
from cls_core.config.files import load_config
from cls_core.runs.training_run import fit, prepared
from cls_core.screening.learning_curve import measure_curve
from cls_core.suggest import suggest
from cls_core.train import train
from tune import cli

TASKS = ("banking77", "chemprot", "ohsumed", "goemotions")
# A quick model, since each of many draws trains one. It is scored on so many of the test rows.
_FROZEN = {"train.freeze": "all", "model.head": "kernel", "model.pool_layers": "top", "data.fold_dev": True}
_TEST_ROWS = 2000


@dataclass(frozen=True)
class Task:
    name: str
    labelled: pd.DataFrame
    # With the labels that are to be hidden.
    pool: pd.DataFrame
    test: pd.DataFrame

    @classmethod
    def read(cls, data: Path, name: str) -> "Task":
        def rows(path: str) -> pd.DataFrame:
            return pd.read_csv(data / path, na_filter=False).set_axis(["text", "label"], axis=1)

        if name != "banking77":
            whole = rows(f"large/{name}/train.csv.gz")
            return cls(name, whole[:500], whole[500:3500], rows(f"large/{name}/test.csv.gz"))
        labelled, whole = rows("suite/banking77/train.csv"), rows("banking77/train.csv")
        others = whole[~whole["text"].str.strip().str.lower().isin(labelled["text"].str.strip().str.lower())]
        return cls(name, labelled, others, rows("suite/banking77/test.csv"))

    @property
    def settings(self) -> dict[str, Any]:
        several = {"train.metric": "macro_f1", "data.problem": "multi_label"}
        return {**_FROZEN, **(several if self.name == "goemotions" else {"train.metric": "accuracy"})}

    def with_labels_for(self, rows: pd.DataFrame) -> tuple[Path, float]:
        """The model's folder, and its test score in points."""
        test = self.test.sample(_TEST_ROWS, random_state=0)
        data = {"train": pd.concat([self.labelled, rows], ignore_index=True), "test": test}
        trained = train(data=data, out=tempfile.mkdtemp(dir="."), overrides=self.settings)
        return trained.folder, 100 * trained.metrics["test"][self.settings["train.metric"]]

    def at_random(self, count: int) -> float:
        return statistics.fmean(
            self.with_labels_for(self.pool.sample(count, random_state=seed))[1] for seed in range(3)
        )


def search(task: Task) -> Iterator[Figure]:
    (folder := Path(task.name).resolve()).mkdir()
    for name, rows in (("train", task.labelled), ("test", task.test), ("pool", task.pool[["text"]])):
        rows.to_csv(folder / f"{name}.csv", index=False)
    settings = ({}, {"data.unlabelled": str(folder / "pool.csv")})
    plain, ours = (isolated(default_search, data=str(folder), overrides=one, keep=None) for one in settings)
    detail = " against ".join(f"{100 * run['score']:.1f} in {run['wall_seconds']:.0f} s" for run in (ours, plain))
    yield Figure(
        f"{task.name}: points that the pool gains", 100 * (ours["score"] - plain["score"]), detail, at_least=-0.5
    )
    yield Figure(f"{task.name}: its time over that without", ours["wall_seconds"] / plain["wall_seconds"], at_most=2)


def suggestions(task: Task) -> Iterator[Figure]:
    chosen, pool = task.pool[:0], task.pool[["text"]].reset_index()
    for _ in range(2):
        rows = suggest(task.with_labels_for(chosen)[0], pool, rows=200).frame()["index"]
        chosen = pd.concat([chosen, task.pool.loc[rows]])
    count = 1000 if task.name == "banking77" else 400
    ours, theirs = task.with_labels_for(chosen)[1], task.at_random(count)
    yield Figure(
        f"{task.name}: 400 suggested rows over {count:,} random ones",
        ours - theirs,
        f"{ours:.1f} against {theirs:.1f}",
        at_least=0,
    )


def forecast(task: Task) -> Iterator[Figure]:
    task.labelled.to_csv("labelled.csv", index=False)
    curve = measure_curve(fit(*prepared(load_config(None, task.settings, "labelled.csv"))))
    now, found = task.with_labels_for(task.pool[:0])[1], task.at_random(len(task.labelled))
    likely, low, high = 100 * np.array(curve.forecast(now / 100))
    detail = f"from {now:.1f} to {found:.1f}; the forecast was {likely:.1f} ({low:.1f} to {high:.1f})"
    yield Figure(f"{task.name}: points by which the forecast is off", abs(likely - found), detail, at_most=1.5)


def _command(arguments: list[str]) -> dict[str, Any]:
    sys.argv = ["clstune", *arguments]
    with suppress(SystemExit):
        cli.main()
    return {"written": Path("out.csv").stat().st_size}


def speed(task: Task) -> Iterator[Figure]:
    model, random = str(task.with_labels_for(task.pool[:0])[0].resolve()), np.random.default_rng(0)
    words, found = np.array(" ".join(task.pool["text"]).split()), {}
    for count in (10_000, 100_000):
        (file := Path(f"{count}.txt").resolve()).write_text("\n".join(map(" ".join, random.choice(words, (count, 8)))))
        for command, options in (("suggest", ["--rows", "400"]), ("predict", []))[: 1 + (count > 10_000)]:
            found[command, count] = isolated(
                _command, arguments=[command, model, str(file), "--out", "out.csv", *options]
            )
    ours, theirs, small = (found[key] for key in (("suggest", 100_000), ("predict", 100_000), ("suggest", 10_000)))
    detail = f"{ours['wall_seconds']:.0f} against {theirs['wall_seconds']:.0f} s"
    yield Figure(
        "suggest's time over predict's, on 100,000 texts",
        ours["wall_seconds"] / theirs["wall_seconds"],
        detail,
        at_most=1.2,
    )
    yield Figure(
        "Its memory over that on 10,000", ours["peak_mb"] / small["peak_mb"], f"{ours['peak_mb']:.0f} MB", at_most=1.2
    )


PARTS = {part.__name__: part for part in (search, suggestions, forecast, speed)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unlabelled", description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    arguments = parser.parse_args()
    tasks = [Task.read(arguments.data, name) for name in arguments.tasks]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        jobs = [(name, task) for name in arguments.only for task in tasks[: 1 if name == "speed" else None]]
        report(figure for name, task in jobs for figure in PARTS[name](task))
