"""The way from a model to production, on real data: `python -m benchmarks.shipping DATA STUDIES`.

DATA holds the data sets that docs/benchmarks.md lists. STUDIES is the working folder of the suite's default searches,
as `benchmarks.quality --keep` leaves it. The helpdesk's studies are added to it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cls_core
from benchmarks.harness import ROOT, Figure, isolated, report

_HELPDESK = {"data.text": ["subject", "body"], "data.label": "queue"}
_FROZEN = {"train.freeze": "all", "model.head": "kernel", "data.label_names": True}


def _audit(file: str) -> dict[str, Any]:
    from cls_core.audit import audit

    return {"ids": [row["ticket_id"] for row in audit(file, overrides=_HELPDESK).rows]}


def audit(data: Path) -> Iterator[Figure]:
    flipped = set(pd.read_csv(data / "helpdesk/flipped.csv")["ticket_id"])
    found = isolated(_audit, file=str(data / "helpdesk/export.csv"))
    hits = len(flipped.intersection(found["ids"][: len(flipped)]))
    yield Figure(f"Flipped labels in the audit's top {len(flipped)}", hits, at_least=24)
    yield Figure("Seconds for that audit", found["wall_seconds"], at_most=30)


def precision(data: Path) -> Iterator[Figure]:
    """One model. Its dev and test rows are dealt ten times into rows that set the threshold, and rows that test it."""
    from cls_core.scoring.acceptance import Acceptance
    from cls_core.tasks.catalogue import read_dataset
    from cls_core.train import train

    with tempfile.TemporaryDirectory() as folder:
        model = cls_core.load(train(data=data / "banking77", out=folder, overrides=_FROZEN).folder)
    dataset = read_dataset(model.config)
    rows = dataset.dev.joined(dataset.test)
    outcomes = model.outcomes(rows)
    right, precisions, gaps = outcomes.predicted == rows.targets, [], []
    for seed in range(10):
        held, new = np.split(np.random.default_rng(seed).permutation(len(rows)), [len(dataset.dev)])
        rule = Acceptance.of(outcomes.take(held), right[held]).limits(0.95)
        accepted = rule.accepts(outcomes.certainty[new], outcomes.familiarity[new])
        running = np.cumsum(right[new][np.argsort(-outcomes.certainty[new])]) / np.arange(1, len(new) + 1)
        precisions.append(right[new][accepted].mean())
        gaps.append((np.flatnonzero(running >= 0.95)[-1] + 1) / len(new) - accepted.mean())
    detail = f"precision {min(precisions):.3f} to {max(precisions):.3f}"
    yield Figure("Splits of 10 that keep a precision of 0.95", sum(p >= 0.95 for p in precisions), detail, at_least=9)
    yield Figure("Coverage points under hindsight", 100 * np.mean(gaps), f"at most {100 * max(gaps):.1f}", at_most=10)


def _search(folder: str, file: str, name: str, seed: int, earlier: str | None = None) -> dict[str, Any]:
    from tune.search import search
    from tune.study.record import Study

    os.chdir(folder)
    overrides = {**_HELPDESK, "search.seed": seed, "train.seed": seed}
    result = search("bert_cls.yaml", data=file, name=name, overrides=overrides, from_study=earlier)
    study = Study(name)
    runs = [(run.outcome.study_seconds, run.score) for run in study.ranked()]
    return {"score": result.winner.score, "seconds": study.header.seconds, "runs": runs}


def _helpdesk_search(data: Path, file: str, name: str, seed: int = 0, earlier: str | None = None) -> dict[str, Any]:
    file = str(data / "helpdesk" / file)
    return isolated(_search, folder=str(Path.cwd()), file=file, name=name, seed=seed, earlier=earlier)


def off_topic(data: Path) -> Iterator[Figure]:
    _helpdesk_search(data, "export.csv", "helpdesk")
    model, rows = cls_core.load("mlruns/studies/helpdesk/model"), pd.read_csv(data / "helpdesk/out_of_scope.csv")
    declined = model.predict(rows, min_precision=0.8).frame()["label"].isna().groupby(rows["kind"]).mean()
    fresh = model.evaluate(data / "helpdesk/fresh.csv", min_precision=0.8).accepted
    detail = f"{declined['otherbank']:.0%} of other intents; {fresh['coverage']:.0%} of the fresh rows are accepted"
    yield Figure("Percent of off-topic texts declined", 100 * declined.drop("otherbank").item(), detail, at_least=90)


def next_month(data: Path) -> Iterator[Figure]:
    _helpdesk_search(data, "export.csv", "helpdesk")
    for seed in range(3):
        fresh = _helpdesk_search(data, "next_month.csv", f"fresh-{seed}", seed)
        ours = _helpdesk_search(data, "next_month.csv", f"from-{seed}", seed, "helpdesk")
        reached = min((seconds for seconds, score in ours["runs"] if score >= fresh["score"]), default=np.inf)
        detail = " against ".join(f"dev {run['score']:.4f} in {run['seconds']:.0f} s" for run in (ours, fresh))
        name = f"Time to a fresh search's dev score, over that search's, seed {seed}"
        yield Figure(name, reached / fresh["seconds"], f"winners: {detail}", at_most=0.5)


def _without_clstune(folder: Path, texts: list[str]) -> list[str]:
    """Without `site`, Python finds the libraries but not the link by which clstune is installed."""
    command = [sys.executable, "-S", ROOT / "benchmarks/stock_runtimes.py", folder]
    environment = {**os.environ, "PYTHONPATH": sysconfig.get_path("purelib")}
    done = subprocess.run(command, input=json.dumps(texts), env=environment, stdout=-1, text=True, check=True)
    return json.loads(done.stdout)


def exports(data: Path) -> Iterator[Figure]:
    from cls_core.export import export_hf, export_onnx

    forms = {"hf": export_hf, "onnx": export_onnx, "int8": lambda model, out: export_onnx(model, out, int8=True)}
    for task in sorted(path.parent for path in data.glob("suite/*/test.csv")):
        model = Path(f"mlruns/studies/bert_cls-{task.name}/model")
        texts = list(pd.read_csv(task / "test.csv", na_filter=False)["text"])[:1000]
        expected = np.array([str(row["label"]) for row in cls_core.load(model).predict(texts)])
        for form, export in forms.items():
            name, must = f"Percent as predict: {task.name}, {form}", 96 if form == "int8" else 99
            with tempfile.TemporaryDirectory() as folder:
                try:
                    found = _without_clstune(export(model, Path(folder, form)), texts)
                    yield Figure(name, 100 * np.mean(found == expected), at_least=must)
                except cls_core.WorkFailed as refusal:
                    yield Figure(name, np.nan, " ".join(str(refusal).split()), at_least=must)


def student(data: Path) -> Iterator[Figure]:
    from cls_core.distill import distill
    from cls_core.train import train

    labelled, settings = data / "suite/banking77", {**_FROZEN, "model.name": "sentence-transformers/all-mpnet-base-v2"}
    texts, scores, speeds = list(pd.read_csv(labelled / "test.csv")["text"])[:500], [], []
    with tempfile.TemporaryDirectory() as folder:
        teacher = train(data=labelled, out=Path(folder, "teacher"), overrides={**settings, "data.fold_dev": True})
        out, unlabelled = Path(folder, "student"), data / "banking77/train.csv"
        for trained in (teacher, distill(teacher.folder, data=labelled, out=out, unlabelled=unlabelled)):
            model, times = cls_core.load(trained.folder), []
            for _ in range(3):
                started = time.perf_counter()
                model.predict(texts)
                times.append(time.perf_counter() - started)
            scores.append(100 * trained.metrics["test"]["accuracy"])
            speeds.append(len(texts) / statistics.median(times))
    detail = f"{scores[1]:.1f} against {scores[0]:.1f}"
    yield Figure("The student's test points over its teacher's", scores[1] - scores[0], detail, at_least=-1)
    detail = f"{speeds[1]:.0f} against {speeds[0]:.0f} texts/s"
    yield Figure("Its speed over the teacher's", speeds[1] / speeds[0], detail, at_least=4)


PARTS = {part.__name__: part for part in (audit, precision, off_topic, exports, student, next_month)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipping", description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("studies", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    os.chdir(arguments.studies)
    report(figure for name in arguments.only for figure in PARTS[name](arguments.data))
