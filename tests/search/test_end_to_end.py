"""One search on real Ray, Optuna and MLflow, and everything that a user does with it."""

import csv
import ipaddress
import json
import random
import re
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from playwright.sync_api import sync_playwright

import cls_core
from cls_core.train import train
from tests.search.conftest import SPACE
from tests.search.processes import PATIENCE, answers, fetch, free_port, started, tracked_runs, wait_until
from tests.tiny import TOPICS, command, sentence, write_texts
from tune import delivery
from tune.study.record import Study

MARKUP = "<b>R&D</b>"
SCRIPT = "</script><img src=x onerror=alert(1)> 体育"


@pytest.fixture(scope="module")
def searched(tmp_path_factory, write_space):
    folder = tmp_path_factory.mktemp("search")
    data = write_texts(folder / "data", names={"fruit": MARKUP, "tool": SCRIPT})
    settings = {"confirm": {"top": 1, "seeds": 2}, "register_as": "tickets", "latency": True}
    write_space({**SPACE, "model.layers": [1, 2]}, {"data.path": str(data)}, folder, **settings)
    addresses, commands = set(), set()
    # The product must keep to loopback by itself, without the switches that the test suite sets.
    unset = dict.fromkeys(["RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"])
    # Too long for the sockets that Ray would put under it.
    (long := folder / ("temporary" * 10)).mkdir()
    with started(
        folder, "-m", "tune.search", "--space", "space.yaml", "--trials", 6, TMPDIR=str(long), **unset
    ) as driver:

        def has_ended():
            with suppress(psutil.Error):
                me = psutil.Process(driver.pid)
                family = {process.pid: process for process in [me, *me.children(recursive=True)]}
                for socket in psutil.net_connections():
                    if socket.pid in family:
                        addresses.update(address.ip for address in (socket.laddr, socket.raddr) if address)
                commands.update(" ".join(process.cmdline()) for process in family.values())
            return driver.poll() is not None

        wait_until(has_ended, driver, pause=0.2)
    assert driver.returncode == 0, driver.output()
    return SimpleNamespace(folder=folder, output=driver.output(), addresses=addresses, commands=commands)


@pytest.fixture
def study(searched, monkeypatch):
    monkeypatch.chdir(searched.folder)
    return Study("space")


def test_a_local_search_keeps_to_loopback(searched):
    assert searched.addresses and any("raylet" in line for line in searched.commands)
    for address in map(ipaddress.ip_address, searched.addresses):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    # That process is the one which queries cloud metadata services.
    assert not any("dashboard/dashboard.py" in line for line in searched.commands)


def test_mlflow_holds_the_table(searched, study):
    parent, children, runs = tracked_runs(searched.folder)
    assert [int(run.data.tags["trial"]) for run in children] == list(range(6))
    for run, trial in zip(children, study.trials, strict=True):
        assert (run.data.tags["state"], run.data.metrics["score"]) == (trial.state, trial.score)
        assert float(run.data.params["train.lr"]) == trial.config.train.lr and run.data.params["train.threads"]
        assert run.data.tags["winner"] == str(trial is delivery.winner(study)).lower()
        assert {"seconds", "curve_accuracy", "dev_macro_f1", "latency_ms"} <= run.data.metrics.keys()
        assert {"data_fingerprint", "version.torch", "mlflow.source.name"} <= run.data.tags.keys()
        logged = {entry.dataset.name: json.loads(entry.dataset.profile) for entry in run.inputs.dataset_inputs}
        assert logged == {"data (train)": {"num_rows": 48}, "data (dev)": {"num_rows": 30}}
    assert sum(run.data.tags["kind"] == "confirm" for run in runs) == len(study.of_kind("confirm"))
    assert f"Verdict: {parent.data.tags['mlflow.note.content']}" in searched.output
    assert parent.data.metrics["test_accuracy"] == study.conclusion().test["accuracy"]
    assert list(searched.folder.glob(f"mlruns/*/{parent.info.run_id}/artifacts/report.html"))


def test_actors_are_reused_and_weights_are_linked(searched, study):
    assert len({trial.outcome.worker for trial in study.finished()}) < 6
    assert len({path.stat().st_ino for path in Path("mlruns").rglob("*.safetensors")}) <= 3


def test_retraining_repeats_the_winner(study, tmp_path):
    weights = (study.folder / "model/model.safetensors").read_bytes()
    assert command("tune.retrain", "space", "--exact", "--out", tmp_path / "retrained") == 0
    train(study.folder / "exact_config.yaml", out=tmp_path / "trained")
    assert [(tmp_path / name / "model.safetensors").read_bytes() for name in ("retrained", "trained")] == [weights] * 2
    (run,) = [run for run in tracked_runs(".")[2] if run.data.tags["kind"] == "retrain"]
    assert run.data.metrics["score"] == delivery.winner(study).score


def test_predictions_recompute_to_the_test_accuracy(study, capsys):
    assert command("cls_core.predict", study.folder / "model", "data/test.csv") == 0
    predicted = [json.loads(line)["label"] for line in capsys.readouterr().out.splitlines()]
    true = [row["label"] for row in csv.DictReader(Path("data/test.csv").read_text("utf-8").splitlines())]
    assert sum(a == b for a, b in zip(predicted, true, strict=True)) / 30 == study.conclusion().test["accuracy"]


def test_the_registered_model_is_served_from_its_bundled_code(searched, study):
    chance, port = random.Random(2), free_port()
    texts = [sentence(chance, [chance.choice(list(TOPICS))]) for _ in range(100)]
    arguments = ("-m", "mlflow", "models", "serve", "-m", "models:/tickets/1", "--env-manager", "local", "-p", port)
    with started(searched.folder, *arguments, PYTHONPATH=None, MLFLOW_TRACKING_URI="sqlite:///mlflow.db") as server:
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/ping"), server)
        body = json.dumps({"dataframe_split": pd.DataFrame({"text": texts}).to_dict("split")}).encode()
        served = json.loads(fetch(f"http://127.0.0.1:{port}/invocations", body))["predictions"]
        request = {"dataframe_records": [{"text": texts[0]}], "params": {"top_k": 2}}
        (with_top,) = json.loads(fetch(f"http://127.0.0.1:{port}/invocations", json.dumps(request).encode()))[
            "predictions"
        ]
    assert len(with_top["top"]) == 2 and with_top["top"][0]["label"] == with_top["label"]
    expected = cls_core.load(study.folder / "model", precision="fp32").predict(texts)
    assert served == [pytest.approx(prediction, abs=1e-3) for prediction in expected]
    (requirements,) = Path("mlruns").rglob("requirements.txt")
    assert "torch==" in requirements.read_text() and any(requirements.parent.glob("code/cls_core_*/predict.py"))


@contextmanager
def browser_page():
    """It can reach nothing but files and loopback."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser.new_page(viewport={"width": 1800, "height": 900})


def test_the_printed_link_opens_the_trials_best_first(searched, study):
    port = free_port()
    link = re.search(r"The trials in MLflow: (\S+)", searched.output)[1].replace(":5000/", f":{port}/")
    arguments = ("-m", "mlflow", "ui", "--port", port, "--workers", 1)
    with (
        started(searched.folder, *arguments, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as server,
        browser_page() as page,
    ):
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"), server)
        page.goto(link)
        rows = page.locator(".ag-center-cols-container .ag-row")
        rows.nth(len(study.trials) - 1).wait_for(timeout=PATIENCE * 1000)
        titles = page.locator(".ag-header-cell").all_inner_texts()
        first = page.locator('.ag-row[row-index="0"] [col-id*="score"]').inner_text()
        assert (
            rows.count() == len(study.trials) and "WINNER" in page.locator('.ag-row[row-index="0"]').first.inner_text()
        )
    assert float(first) == pytest.approx(max(trial.score for trial in study.trials), abs=1e-3)
    assert {"score", "train.lr", "model.pooling"} <= {title.strip().lstrip("123 ") for title in titles}


def test_the_report_draws_offline_and_shows_labels_literally(study):
    url, errors, requests = (study.folder / "report.html").as_uri(), [], []
    with browser_page() as page:
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        page.wait_for_function("[...document.querySelectorAll('.plot')].every(p => p.querySelector('.main-svg'))")
        titles, cells = page.locator("h2").all_inner_texts(), page.locator("td").all_inner_texts()
        ticks = page.locator(".plot").last.locator(".ytick text").all_text_contents()
        assert page.locator(".plot").count() >= 4 and not page.locator("img, td b").count()
        assert page.locator(".tiles div").first.inner_text().endswith("accuracy on test")
    assert not errors and [request for request in requests if not request.startswith(("data:", "blob:"))] == [url]
    assert {MARKUP, SCRIPT} <= set(cells) & set(ticks)
    assert {"Leaderboard", "Confusion matrix, on test", "Learning curves", "Score against latency"} <= set(titles)
    assert ("Parallel coordinates" in titles) == (sum(trial.score is not None for trial in study.trials) >= 8)
