"""A least recall, drift, attributes and the light endpoint, on real data: `python -m benchmarks.decisions DATA`."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import chdir, suppress
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import cls_core
from benchmarks.harness import Figure, report
from cls_core.config.files import load_config
from cls_core.data.splitting import Partition
from cls_core.export import export_onnx
from cls_core.monitor import monitor
from cls_core.prediction.monitoring import measure_drift
from cls_core.runs.training_run import prepared
from cls_core.scoring.acceptance import Acceptance
from cls_core.train import train
from cls_core.training.frozen import Cache
from cls_core.training.loop import Trainer

_FROZEN = {"train.freeze": "all", "model.head": "kernel", "model.pool_layers": "top"}
_MODELS = {"frozen": _FROZEN, "tuned": {"train.epochs": 4}}
_HELPDESK = {"data.text": ["subject", "body"], "data.label": "queue"}


def recall(data: Path) -> Iterator[Figure]:
    """Ten models, each of 4,000 rows. The others are dealt ten times into rows that set the offset, and fresh ones."""
    rows = pd.concat(pd.read_csv(file) for file in sorted((data / "large/germeval18").glob("*.csv.gz")))
    rows.assign(label=np.where(rows["label"] == "OTHER", "other", "offensive")).to_csv("abuse.csv", index=False)
    config, dataset = prepared(load_config(None, _FROZEN, "abuse.csv"))
    problem, known, number = dataset.problem, dataset.known, dataset.problem.names.index("offensive")
    found: dict[int, list[tuple[float, float]]] = {500: [], 1500: []}
    for random in map(np.random.default_rng, range(10)):
        trained, others = np.split(random.permutation(len(known)), [4000])
        (trainer := Trainer(config, dataset, rows=Partition(trained, others), cache=Cache(Path("cache")))).advance()
        out, logits = trainer.held_out(), trainer.network.head(trainer.frozen_features()[others]).numpy()
        scores, deals = problem.scores(logits, out.calibration), [random.permutation(len(others)) for _ in range(9)]
        for order, count in product([np.arange(len(others)), *deals], found):
            held, fresh = np.split(order, [count])
            kept = out.outcomes.shortfalls[held], problem.dense(out.targets[held]), out.groups[held]
            rule = Acceptance(count, 0, []).with_recalls(*kept).rule(problem, out.calibration, None, "offensive=0.9")
            said, true = problem.decide(scores[fresh], rule.calibration) == number, out.targets[fresh] == number
            hits = true[np.argsort(-scores[fresh, number])].cumsum()
            best = (hits / np.arange(1, len(hits) + 1))[hits >= 0.9 * true.sum()].max()
            found[count].append((said[true].mean(), best - true[said].mean()))
    for count, pairs in found.items():
        recalls, gaps = np.transpose(pairs)
        name = f"Splits of 100 that keep a recall of 0.9, from {count} rows"
        yield Figure(name, sum(recalls >= 0.9), f"{recalls.min():.3f} to {recalls.max():.3f}", at_least=90)
        yield Figure(
            "Precision points under hindsight", 100 * gaps.mean(), f"at most {100 * gaps.max():.1f}", at_most=5
        )


def false_alarms(data: Path) -> Iterator[Figure]:
    """Trained on 1,500 rows of 20 of banking77's intents, and shown samples of 200 of their other rows."""
    rows = pd.read_csv(data / "banking77/train.csv")
    rows = rows[rows["category"].isin(rows["category"].unique()[:20])].sample(frac=1, random_state=0)
    for name, settings in _MODELS.items():
        model, found = cls_core.load(train(data=rows[:1500], out=f"alarms-{name}", overrides=settings).folder), []
        for seed in range(100):
            rows[1500:].sample(200, random_state=seed).to_csv("sample.csv", index=False)
            found.append(measure_drift(model, model.source("sample.csv")))
        yield Figure(f"Alarms on 100 unchanged samples, {name}", sum(drift.drifted for drift in found), at_most=5)
        errors = np.abs(
            [drift.accuracy["now"] - model.evaluate(rows[1500:]).metrics["accuracy"] for drift in found[:10]]
        )
        yield Figure(
            "Points by which the accuracy's estimate is off",
            100 * errors.mean(),
            f"at most {100 * errors.max():.1f}",
            at_most=3,
        )


def changes(data: Path) -> Iterator[Figure]:
    old, later, other = (
        pd.read_csv(data / f"helpdesk/{name}.csv") for name in ("export", "next_month", "out_of_scope")
    )
    month = later[~later["ticket_id"].isin(old["ticket_id"])]
    usual = month[month["queue"].isin(old["queue"])]
    off_topic = pd.concat([usual, other[other["kind"] != "otherbank"].sample(round(len(usual) / 9), random_state=0)])
    for name, settings in _MODELS.items():
        folder = train(data=old, out=f"changes-{name}", overrides={**_HELPDESK, **settings}).folder
        for what, rows, is_new in (
            ("the new queue", month, 1),
            ("10% off the topic", off_topic, 1),
            ("neither", usual, 0),
        ):
            drift = monitor(folder, rows[["subject", "body"]])
            detail = f"{drift.rows} rows. {' '.join(drift.alarms)}"
            yield Figure(f"Alarm for a month with {what}, {name}", drift.drifted, detail, is_new, is_new)


def attributes(data: Path) -> Iterator[Figure]:
    """Urgent is a gold customer's text with the word card. Each text is followed by a long, unrelated one."""
    rows, random = pd.read_csv(data / "banking77/train.csv").sample(2500, random_state=0), np.random.default_rng(0)
    filler = pd.read_csv(data / "suite/agnews/test.csv")["text"].to_numpy()
    table = pd.DataFrame({"subject": rows["text"], "body": [" ".join(random.choice(filler, 4)) for _ in rows.index]})
    table = table.assign(
        channel=random.choice(["web", "mail", "chat"], 2500), tier=random.choice(["free", "plus", "gold"], 2500)
    )
    is_urgent = (table["tier"] == "gold") & table["subject"].str.contains("card", case=False)
    tasks = {name: (is_urgent, settings) for name, settings in _MODELS.items()}
    tasks["frozen, were it the word alone"] = table["subject"].str.contains("card", case=False), _FROZEN
    for number, (name, (flags, settings)) in enumerate(tasks.items()):
        table["label"] = np.where(flags, "urgent", "normal")
        columns = {"data.text": ["subject", "body", "channel", "tier"], "data.label": "label"}
        model = cls_core.load(train(data=table[:1000], out=f"tiers-{number}", overrides={**columns, **settings}).folder)
        found = model.evaluate(table[1000:]).per_class[model.problem.names.index("urgent")]
        yield Figure(
            f"Recall of the urgent rows, {name}", found["recall"], f"precision {found['precision']:.3f}", at_least=0.9
        )


def _ask(port: int, texts: list[str]) -> list[str]:
    body = json.dumps({"dataframe_records": [{"text": text} for text in texts]}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return [row["label"] for row in json.load(answer)["predictions"]]


def endpoint(data: Path) -> Iterator[Figure]:
    """In a new environment that has only the export's requirements."""
    folder = export_onnx(
        train(data=data / "suite/banking77", out="served", overrides=_FROZEN).folder, "light", int8=True
    )
    subprocess.run([sys.executable, "-m", "venv", "bare"], check=True)
    subprocess.run(["bare/bin/pip", "install", "--quiet", "-r", folder / "requirements.txt"], check=True)
    environment = {**os.environ, "PATH": f"{Path('bare/bin').resolve()}:{os.environ['PATH']}", "PYTHONPATH": ""}
    environment["MLFLOW_DISABLE_TELEMETRY"] = "true"
    has_torch = subprocess.run(["python", "-c", "import torch"], env=environment, capture_output=True).returncode == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", folder, "--env-manager", "local", "--port", str(port)]
    server = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    texts, said = list(pd.read_csv(data / "suite/banking77/test.csv")["text"][::10]), []
    try:
        for _ in range(60):
            with suppress(OSError):
                said = [label for text in texts for label in _ask(port, [text])]
                break
            time.sleep(1)
        sizes = [process.memory_info().rss / 1e6 for process in server.children(recursive=True)]
        launcher = server.memory_info().rss / 1e6
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()
    exported, whole = cls_core.load_onnx(folder), cls_core.load("served")
    same, as_whole = (
        100 * np.mean([model.predict([text])[0]["label"] for text in texts] == np.array(said))
        for model in (exported, whole)
    )
    yield Figure("Whether that environment has torch", has_torch, at_most=0)
    yield Figure(
        "Percent of the served labels as predict gives them", same, f"{as_whole:.1f} as before int8", at_least=100
    )
    yield Figure(
        "MB of the server", sum(sizes), f"and {launcher:.0f} for the mlflow command that started it", at_most=400
    )
    written = subprocess.run(
        ["mlflow", "models", "generate-dockerfile", "-m", folder, "-d", "image"], env=environment, capture_output=True
    )
    yield Figure(
        "Whether a Dockerfile is written", not written.returncode and Path("image/Dockerfile").exists(), at_least=1
    )


PARTS = {part.__name__: part for part in (recall, false_alarms, changes, attributes, endpoint)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decisions", description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        report(figure for name in arguments.only for figure in PARTS[name](arguments.data))
