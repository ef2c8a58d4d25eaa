"""How long a user waits, through each interface: `python -m benchmarks.interfaces DATA`. It uses all cores."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pandas as pd

import cls_core
from benchmarks.harness import ONNX_PEER, ROOT, Figure, in_turns, peer_python, python, report
from tests.search.processes import answers, fetch, free_port, started, wait_until

_EMPTY_MODEL = """
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

class Empty(PythonModel):
    def predict(self, context, model_input, params=None):
        return model_input

set_model(Empty())
"""


def first_trial(data: Path) -> Iterator[Figure]:
    """Its study also gives the other parts their model."""
    from tune.study.record import Study

    Path("one.yaml").write_text("base: {train: {epochs: 1}}")
    began = time.time()
    python(
        "-m", "tune.search", "--space", "one.yaml", "--data", data, "--name", "one", "--set", "search.register_as=one"
    )()
    outcome = Study("one").base.outcome
    waited = outcome.ended - outcome.seconds - began
    (imports,) = in_turns(3, python("-c", "import torch, ray.tune; from transformers import BertModel"))
    detail = f"{waited:.1f} against {imports:.1f} s"
    yield Figure("Command to first trial, over importing torch, BERT and Ray", waited / imports, detail, at_most=1.5)


def one_text(model: Path) -> Iterator[Figure]:
    jobs = [python("-m", "cls_core.predict", folder, "--text", "Where is my card?") for folder in ("onnx", model)]
    exported, plain, imports = in_turns(3, *jobs, python("-c", "import torch; from transformers import BertModel"))
    detail = f"{exported:.2f} against {imports:.1f} s; {plain:.1f} s from the model folder"
    yield Figure("predict --text on ONNX, over importing torch and BERT", exported / imports, detail, at_most=0.3)


def _onnx_peer_speed(encoder: str, texts: list[str]) -> float:
    if not (interpreter := peer_python("onnx", *ONNX_PEER)):
        return math.nan
    command = [interpreter, ROOT / "benchmarks/onnx_peer.py", encoder]
    done = subprocess.run(command, input=json.dumps(texts), capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def many_texts(model: Path, texts: list[str]) -> Iterator[Figure]:
    import torch
    from sentence_transformers import SentenceTransformer

    name = cls_core.load(model).config.model.name
    runs = {kind: cls_core.load(model, precision=kind).predict for kind in ("fp32", "bf16")}
    runs.update({kind: cls_core.load_onnx(kind).predict for kind in ("onnx", "int8")})
    for dtype in (torch.float32, torch.bfloat16):
        runs[dtype] = SentenceTransformer(name, model_kwargs={"dtype": dtype}).encode
    times = in_turns(3, *(partial(run, texts) for run in runs.values()))
    speeds = {kind: len(texts) / seconds for kind, seconds in zip(runs, times, strict=True)}
    in_fp32 = {"torch": speeds[torch.float32], "ONNX": _onnx_peer_speed(name, texts)}
    for kind in ("fp32", "bf16", "onnx", "int8"):
        peers = {"torch in bf16": speeds[torch.bfloat16]} if kind == "bf16" else in_fp32
        detail = f"{speeds[kind]:.0f} against " + ", ".join(f"{speed:.0f} ({peer})" for peer, speed in peers.items())
        ratio, must = speeds[kind] / max(peers.values()), 2 if kind == "int8" else 1
        yield Figure(f"Texts/s in {kind}, over sentence-transformers' best", ratio, detail, at_least=must)


def served(model: Path, text: str) -> Iterator[Figure]:
    import mlflow
    from mlflow.models import infer_signature

    from cls_core.data.texts import Texts

    Path("empty.py").write_text(_EMPTY_MODEL)
    signature = infer_signature(pd.DataFrame({"text": [text]}))
    mlflow.pyfunc.save_model("empty", python_model="empty.py", signature=signature, pip_requirements=[])
    body, times = json.dumps({"dataframe_records": [{"text": text}]}).encode(), []
    for uri in ("models:/one/1", "empty"):
        arguments = ("-m", "mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "-p", port := free_port())
        with started(".", *arguments, MLFLOW_TRACKING_URI="sqlite:///mlflow.db") as server:
            wait_until(lambda port=port: answers(f"http://127.0.0.1:{port}/ping"), server)
            times += in_turns(200, lambda port=port: fetch(f"http://127.0.0.1:{port}/invocations", body))
    predictor = cls_core.load(model, precision="fp32")
    (network,) = in_turns(200, lambda: predictor.logits(Texts(([text],))))
    whole, empty, network = (1000 * seconds for seconds in (*times, network))
    detail = f"{whole:.1f} ms in all, {empty:.1f} for an empty model, {network:.1f} for the network"
    yield Figure("Further ms of a served request", whole - empty - network, detail, at_most=5)


def figures(data: Path) -> Iterator[Figure]:
    from cls_core.export import export_onnx

    yield from first_trial(data)
    model, texts = Path("mlruns/studies/one/model"), list(pd.read_csv(data / "test.csv")["text"])
    export_onnx(model, "onnx")
    with redirect_stdout(sys.stderr):
        export_onnx(model, "int8", int8=True)
    yield from one_text(model)
    yield from many_texts(model, texts)
    yield from served(model, texts[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve(), help="a folder with test.csv (`text,label`)")
    folder = parser.parse_args().data
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        report(figures(folder))
