"""Under default settings, training and prediction give no wrong result, and bad input gets a clear error."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import cls_core
from cls_core.config.files import load_config, parse_assignments
from cls_core.runtime.errors import InputError
from cls_core.tasks.catalogue import read_dataset
from cls_core.train import train
from cls_core.training import inference
from tests.tiny import ROOT, command, finish, make_trainer


@pytest.fixture(scope="module")
def model(text_run, tmp_path_factory):
    return train(overrides={**text_run, "model.pooling": "cls"}, out=tmp_path_factory.mktemp("cls") / "model").folder


@pytest.mark.parametrize("kept_lines", [0, 1, 12, 40, -3])
def test_a_cut_config_is_refused(model, kept_lines):
    config = shutil.copytree(model, Path("copy")) / "config.yaml"
    config.write_text("".join(config.read_text().splitlines(keepends=True)[:kept_lines]))
    for use in (lambda: cls_core.load("copy"), lambda: load_config(config)):
        with pytest.raises(InputError, match=r"config\.yaml"):
            use()


@pytest.mark.parametrize("damage", ["calibration", "labels", "tokenizer"])
def test_no_other_part_of_a_model_falls_back_on_a_default(model, damage):
    path = shutil.copytree(model, Path("copy")) / "clstune.json"
    manifest = json.loads(path.read_text())
    if damage == "tokenizer":
        Path("copy/encoder/tokenizer_config.json").unlink()
    else:
        del manifest[damage]["temperature" if damage == "calibration" else "positions"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="damaged"):
        cls_core.load("copy")


def write_rows(name, numbers):
    Path(name).write_text("text,label\n" + "".join(f"Row {n} here,{'ab'[n % 2]}\n" for n in numbers))


def texts_of(split):
    return set(split.inputs.columns[0])


@pytest.mark.parametrize(
    ("dev", "test", "note"),
    [
        (range(18, 30), range(28, 40), "left out 2 row(s) whose text is also in the test data"),
        (range(30, 40), range(15, 25), "left out 5 row(s) whose text is also in the test data"),
        (range(30, 40), range(30, 40), "left out 10 row(s) whose text is also in the test data"),
    ],
)
def test_no_scored_text_is_trained_or_chosen_on(dev, test, note):
    for name, numbers in (("train.csv", range(20)), ("dev.csv", dev), ("test.csv", test)):
        write_rows(name, numbers)
    data = read_dataset(load_config(data="."))
    assert len(data.test) == len(test) and note in " ".join(data.notes)
    assert not texts_of(data.train) & texts_of(data.dev)
    assert not (texts_of(data.train) | texts_of(data.dev)) & texts_of(data.test)


def test_naming_a_training_file_replaces_all_of_the_configs_data(texts):
    write_rows("mine.csv", range(20))
    Path("run.yaml").write_text(json.dumps({"data": {"path": str(texts())}}))
    data = read_dataset(load_config("run.yaml", {"data.train": "mine.csv"}))
    assert (len(data.train) + len(data.dev), data.test) == (20, None)
    assert f"Read train: {Path('mine.csv').resolve()}." in data.notes


@pytest.mark.parametrize("columns", [["subject", "body"], ["subject", "body", "note"]])
def test_a_row_counts_if_any_text_column_is_filled(text_run, columns):
    bodies = [["apple", "saw"][n % 2] + " old" * (n // 2) for n in range(30)]
    rows = "".join(f"{'' if n % 3 else 'new'},{body},,{'ab'[n % 2]}\n" for n, body in enumerate(bodies))
    Path("rows.csv").write_text(f"subject,body,note,label\n{rows},,,a\n")
    trained = train(data="rows.csv", overrides={**text_run, "data.text": columns})
    data = read_dataset(trained.config)
    labels = [prediction["label"] for prediction in cls_core.load("model").predict_file("rows.csv")]
    assert len(data.train) + len(data.dev) == 30 and labels.index(None) == 30


@pytest.mark.parametrize(
    "text", ["#1 String", "a #1", "*", "&co", "!x", "|", "Q: what?", "- a", "?", "2024-01-31", " "]
)
def test_a_set_value_that_yaml_would_swallow_stays_text(text):
    assert parse_assignments([f"data.text={text}"]) == {"data.text": text}


def test_set_values_are_still_yaml():
    given = parse_assignments(["a=2e-5", "b=[x, '#2']", "c=null", "d={e: true}", "f=-1", "g=hf://a/b:c"])
    assert given == {"a": 2e-5, "b": ["x", "#2"], "c": None, "d.e": True, "f": -1, "g": "hf://a/b:c"}


@pytest.mark.parametrize("fast", [True, False])
def test_an_attack_reaches_a_model_whose_table_is_frozen(text_run, fast):
    settings = {**text_run, "train.freeze": 1, "train.fast": fast, "model.dropout": 0, "model.encoder_dropout": 0}
    plain, attacked = (finish(make_trainer({**settings, "adversarial.method": m})) for m in ("none", "fgm"))
    assert abs(attacked.best.metrics["loss"] - plain.best.metrics["loss"]) > 1e-3
    with pytest.raises(InputError, match="no steps to attack"):
        make_trainer({**text_run, "train.freeze": "all", "adversarial.method": "fgm"})


def test_running_out_of_memory_in_evaluation_leaves_the_training_batch(text_run, monkeypatch):
    to_device = inference.to_device

    def limited(batch, device):
        if len(batch["token_index"]) > 4:
            raise torch.OutOfMemoryError("out of memory")
        return to_device(batch, device)

    expected = train(overrides=text_run, out="roomy").metrics
    monkeypatch.setattr(inference, "to_device", limited)
    monkeypatch.setattr(torch.cuda, "empty_cache", emptying := mock.Mock())
    assert train(overrides=text_run).metrics["dev"] == pytest.approx(expected["dev"], abs=1e-3)
    assert emptying.called


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 7))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ALIASES, "100,000 values"),
        ("a: " + "[" * 2000 + "]" * 2000, "32 levels"),
        ("a0: &a0 1\n" + "".join(f"a{n}: &a{n} {{k: *a{n - 1}}}\n" for n in range(1, 1500)), "32 levels"),
        ("train: &me {lr: *me}", "refers to itself"),
    ],
    ids=["aliases", "depth", "depth by aliases", "circle"],
)
def test_yaml_past_its_limits_is_refused(content, message):
    Path("run.yaml").write_text(content)
    with pytest.raises(InputError, match=f"run.yaml, line .*{message}"):
        load_config("run.yaml")


@pytest.mark.parametrize("depth", [100, 990, 100_000])
def test_deep_json_is_refused(depth):
    Path("rows.jsonl").write_text(
        '{"text": "x", "label": "a"}\n{"text": "y", "meta": ' + "[" * depth + "]" * depth + "}"
    )
    with pytest.raises(InputError, match="line 2.*64 levels"):
        read_dataset(load_config(data="rows.jsonl"))


@pytest.mark.parametrize(
    "content",
    ["x\x1b[2J,y\x1b]0;title\x07,z\na b,c d,e f\n", "text,label\n" + "one,\x1b[31mred\n" * 3 + "two,\x1b[31mRED\n"],
)
def test_escapes_in_the_data_do_not_reach_the_terminal(content, capsys):
    Path("rows.csv").write_text(content)
    assert command("cls_core.train", "--data", "rows.csv", "--set", "data.text=words", "--set", "data.header=true") == 2
    assert command("cls_core.train", "--data", "rows.csv", "--set", "data.header=true") == 2
    assert "\x1b" not in capsys.readouterr().err


def test_a_broken_pipe_is_not_success():
    work = (
        "from argparse import *; from cls_core.runtime.cli import *; run_command(ArgumentParser(), lambda _: print(1))"
    )
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", work], stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_saved_config_holds_what_was_asked(text_run):
    train(overrides={key: value for key, value in text_run.items() if key not in ("train.precision", "train.device")})
    asked = load_config("model/config.yaml").train
    assert (asked.device, asked.precision, asked.threads) == ("auto", "auto", None)
    used = load_config("model/exact_config.yaml").train
    assert "auto" not in (used.device, used.precision) and used.threads


def test_the_library_leaves_its_callers_generator_alone(text_run):
    torch.manual_seed(7)
    before = torch.get_rng_state()
    cls_core.load(train(overrides=text_run).folder).predict(["apple"])
    assert torch.equal(torch.get_rng_state(), before)


def test_importing_and_loading_change_nothing_in_the_process(model):
    script = f"""
import ctypes, os
import torch, torch._dynamo, transformers, sklearn, optuna  # these set variables of their own
before = dict(os.environ)
opened, CDLL = [], ctypes.CDLL
ctypes.CDLL = lambda name, *rest, **more: opened.append(name) or CDLL(name, *rest, **more)
import cls_core, tune.pipeline, tune.retraining
cls_core.load({str(model)!r}).predict(["apple"])
assert dict(os.environ) == before, set(os.environ.items()) ^ set(before.items())
assert None not in opened, "the C library was opened, as for mallopt"
"""
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW", "RAY"))}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=clean, cwd=ROOT)
    assert done.returncode == 0, done.stderr
