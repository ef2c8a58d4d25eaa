"""A command replaces nothing but its own earlier output, and what it exports cannot mislead."""

import json
import resource
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import transformers
from onnx.numpy_helper import to_array

import cls_core
from cls_core.export import export_hf, export_onnx
from cls_core.exports import hf_export, quantising
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.errors import InputError
from cls_core.runtime.files import read_folder
from cls_core.train import train
from tests.tiny import ROOT, command, write_texts


@pytest.fixture(scope="module")
def trained(text_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    data = write_texts(folder / "data", sizes=(200, 90, 60))
    train(data=data, out=folder / "model", overrides={**text_run, "train.epochs": 8, "train.lr": 0.01})
    return folder


@pytest.fixture
def _here(trained):
    shutil.copytree(trained, Path(), dirs_exist_ok=True)


pytestmark = pytest.mark.usefixtures("_here")


@pytest.mark.parametrize("target", ["model/model.safetensors", "data/train.csv", "data/test.csv", "alike.csv"])
def test_no_file_of_the_users_is_replaced(target, capsys):
    Path("alike.csv").write_text("label,score\nfruit,0.5\n")
    before = read_folder(Path())
    assert command("cls_core.predict", "model", "data/dev.csv", "--out", target) == 2
    assert read_folder(Path()) == before and "Choose another name" in capsys.readouterr().err


def test_an_earlier_output_is_replaced_with_its_permissions_until_it_is_edited_or_read(monkeypatch):
    arguments = ("cls_core.predict", "model", "data/dev.csv", "--keep", "text", "--out", out := Path("out.csv"))
    assert command(*arguments) == 0
    out.chmod(0o600)
    assert command(*arguments, "--top-k", 2) == 0
    assert stat.S_IMODE(out.stat().st_mode) == 0o600 and "top" in out.read_text()
    with out.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert command("cls_core.predict", "model", "-", "--out", out) == 2
    out.write_text(out.read_text().replace("fruit", "tool"))
    assert command(*arguments) == 2


def test_an_audit_can_be_repeated_into_the_data_folder(encoder):
    arguments = ("cls_core.audit", "--data", "data", "--set", f"model.name={encoder()}", "--out")
    assert [command(*arguments, f"data/{name}.csv") for name in ("doubts", "doubts", "train")] == [0, 0, 2]


def test_two_predictions_with_one_output_do_not_mix(monkeypatch):
    predict_file = Predictor.predict_file

    def interrupted(self, path, **options):
        yield from predict_file(self, path, **options)
        assert command("cls_core.predict", "model", "--text", "owl", "--out", "out.jsonl") == 0

    monkeypatch.setattr(Predictor, "predict_file", interrupted)
    assert command("cls_core.predict", "model", "data/test.csv", "--out", "out.jsonl") == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == 60


def test_an_export_spares_a_model_that_was_written_meanwhile(monkeypatch):
    monkeypatch.setattr(hf_export, "write_hf", lambda *_: shutil.copytree("model", "out"))
    with pytest.raises(InputError, match="already holds something"):
        export_hf("model", "out")
    assert cls_core.load("out") and not list(Path().glob("*.partial"))


@pytest.mark.parametrize("option", ["--hf", "--onnx"])
def test_a_full_disk_ends_an_export_with_a_message(option, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        code = command("cls_core.export", "model", option, "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and "File too large" in capsys.readouterr().err and not list(Path().glob("*out*"))


def test_a_training_deletes_no_file_that_it_has_open(text_run, monkeypatch):
    """Windows refuses that."""
    unlink = Path.unlink

    def checked(path, **options):
        is_ours = "filelock" not in sys._getframe(1).f_code.co_filename
        assert not is_ours or str(path.resolve()) not in [file.path for file in psutil.Process().open_files()]
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", checked)
    assert train(overrides=text_run, out="again").metrics["dev"]


@pytest.mark.parametrize("family", ["bert", "mpnet", "distilbert", "modernbert"])
def test_a_pipeline_never_answers_from_a_random_head(text_run, encoder, family):
    export_hf(train(overrides={**text_run, "model.name": encoder(family)}, out="other").folder, "hf")
    with pytest.raises(ValueError, match="Could not load model"):
        transformers.pipeline("text-classification", "hf")
    assert "text-classification" not in Path("hf/README.md").read_text()
    # The one name for that class which transformers 4 and 5 both know.
    assert json.loads(Path("hf/tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_int8_cannot_overflow_is_not_chosen_on_test_and_no_export_names_a_path(trained, monkeypatch):
    run, sizes = quantising._run, []
    monkeypatch.setattr(quantising, "_run", lambda graph, texts: sizes.append(len(texts)) or run(graph, texts))
    monkeypatch.setattr(quantising, "FORMS", quantising.FORMS[:1] * 3)
    monkeypatch.setattr(quantising, "CLOSE_ENOUGH", -1)
    monkeypatch.setattr(quantising, "MOST_LOSS", 1)
    export_onnx("model", "small", int8=True), export_hf("model", "hf")
    assert (sizes.count(90), sizes.count(60)) == (4, 2)

    # Without VNNI, two products of a weight and an input up to 255 must fit 16 bits.
    graph = onnx.load("small/model.onnx").graph
    names = {node.input[1] for node in graph.node if node.op_type == "MatMulInteger"}
    assert max(np.abs(to_array(weight).astype(int)).max() for weight in graph.initializer if weight.name in names) <= 64
    contents = [content for folder in ("small", "hf") for content in read_folder(Path(folder)).values()]
    assert not any(str(path).encode() in content for path in (ROOT, sys.prefix, trained.parent) for content in contents)
