import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from transformers import AutoModel, pipeline

import cls_core
from cls_core.exports import quantising
from cls_core.train import train
from tests.tiny import ROOT, TOPICS, command, sentence, write_texts

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("bert", "pair", {"model.pooling": "pooler", "data.truncation": "tail"}),
        ("distilbert", "regression", {"model.pooling": "max", "data.truncation": "head_tail"}),
        ("roberta", "multi_label", {"data.truncation": "chunks", "data.max_chunks": 2, "model.chunk_pooling": "max"}),
        ("mpnet", "single_label", {"model.head": "kernel", "model.pool_layers": "top", "model.prefix": "the new"}),
        ("modernbert", "single_label", {"model.pooling": "attention", "model.pool_layers": [0, 1]}),
        ("deberta-v2", "pair", {}),
    ],
)
def test_onnxruntime_agrees_with_predict(text_run, encoder, texts, family, kind, changes):
    train(data=texts(kind), overrides={**text_run, "model.name": encoder(family), "data.max_len": 9, **changes})
    assert command("cls_core.export", "model", "--onnx", "onnx") == 0
    chance = random.Random(1)
    inputs = [sentence(chance, [chance.choice(list(TOPICS))]) for _ in range(100)]
    inputs = list(zip(inputs, inputs[::-1], strict=True)) if kind == "pair" else inputs

    encoded = Tokenizer.from_file("onnx/tokenizer.json").encode_batch(inputs)
    session = onnxruntime.InferenceSession("onnx/model.onnx")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {i.name: np.array([getattr(e, fields[i.name]) for e in encoded]) for i in session.get_inputs()}
    (scores,) = session.run(None, feed)

    names = json.loads(Path("onnx/labels.json").read_text())["labels"]
    predictions = cls_core.load("model").predict(inputs, top_k=len(names) or None)
    for row, prediction in zip(scores, predictions, strict=True):
        if names:
            expected = {entry["label"]: entry["score"] for entry in prediction["top"]}
            assert dict(zip(names, row, strict=True)) == pytest.approx(expected, abs=1e-3)
        else:
            assert row[0] == pytest.approx(prediction["label"], abs=1e-3)
    file = next(texts(kind).glob("test.*"))
    exported, original = (model.predict_file(file) for model in (cls_core.load_onnx("onnx"), cls_core.load("model")))
    for ours, theirs in zip(exported, original, strict=True):
        assert all(ours[name] == pytest.approx(theirs[name], abs=1e-3) for name in ("label", "score"))


def test_a_graph_model_and_a_used_folder_are_refused(graph_run, capsys):
    train(overrides=graph_run)
    assert command("cls_core.export", "model", "--onnx", "onnx") == 2 and not Path("onnx").exists()
    assert command("cls_core.export", "model", "--onnx", "model") == 2
    errors = capsys.readouterr().err
    assert "only text models export" in errors and "already holds something" in errors


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("bert", "single_label", {"model.pooling": "pooler"}),
        ("bert", "pair", {"model.head": "kernel", "model.pool_layers": "top", "model.prefix": "the new"}),
        ("mpnet", "multi_label", {"model.head": "kernel", "model.pool_layers": "thirds", "model.pooling": "max"}),
        ("roberta", "regression", {"model.pooling": "cls", "model.layers": [0, 2], "data.truncation": "tail"}),
        ("deberta-v2", "single_label", {"model.pool_layers": "top"}),
    ],
)
def test_stock_libraries_load_the_export_and_agree_with_predict(text_run, encoder, texts, family, kind, changes):
    train(data=texts(kind), overrides={**text_run, "model.name": encoder(family, 3), "data.max_len": 16, **changes})
    assert command("cls_core.export", "model", "--hf", "hf") == 0
    model = cls_core.load("model")
    split = model.read_labelled(next(texts(kind).glob("test.*")))[0]
    inputs = [list(row) if kind == "pair" else row[0] for row in zip(*split.inputs.columns, strict=True)]
    factor, shift = model.problem.output_scale(model.calibration)
    expected = factor * model.logits(split.inputs) + shift
    np.testing.assert_allclose(SentenceTransformer("hf").encode(inputs), expected, atol=0.02, rtol=1e-3)
    config = AutoModel.from_pretrained("hf").config
    assert config.model_type == family and "train: 4" in Path("hf/README.md").read_text()
    assert list(config.id2label.values()) == (list(map(str, model.problem.names)) or ["value"])
    if changes.get("model.pooling") == "pooler":
        found = pipeline("text-classification", "hf")(inputs, truncation=True)
        assert found == [pytest.approx(prediction, abs=1e-3) for prediction in model.predict(inputs)]


def test_what_has_no_stock_module_is_refused(text_run, capsys):
    train(overrides={**text_run, "model.pooling": "attention"})
    assert command("cls_core.export", "model", "--hf", "hf") == 2 and not Path("hf").exists()
    assert "attention pooling" in capsys.readouterr().err


def test_int8_is_measured_and_refused_where_it_loses(text_run, capsys, monkeypatch):
    data = write_texts(Path("data"), sizes=(200, 200, 200))
    train(data=data, overrides={**text_run, "train.epochs": 8, "train.lr": 0.01})
    assert command("cls_core.export", "model", "--onnx", "small", "--int8", "--min-precision", 0.9) == 0
    assert "accuracy on 200 test rows" in capsys.readouterr().out
    graph = onnx.load("small/model.onnx").graph
    assert any(node.op_type == "MatMulInteger" for node in graph.node)

    inputs = ["apple pear of the", "never seen before", "saw drill new"]
    models = cls_core.load_onnx("small"), cls_core.load("model")
    exported, original = ([row["label"] for row in model.predict(inputs, min_precision=0.9)] for model in models)
    assert exported == original and None in original and "fruit" in original

    arguments = ["-X", "importtime", "-m", "cls_core.predict", Path("small").resolve(), "--text", inputs[0]]
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert json.loads(done.stdout)["label"] == "fruit" and "onnxruntime" in done.stderr and " torch" not in done.stderr

    monkeypatch.setattr(quantising, "CLOSE_ENOUGH", -1)
    assert command("cls_core.export", "model", "--onnx", "careful", "--int8") == 0
    kinds = {node.op_type for node in onnx.load("careful/model.onnx").graph.node}
    assert "MatMulNBits" in kinds and "MatMulInteger" not in kinds
    careful, plain = (model.predict(inputs) for model in (cls_core.load_onnx("careful"), models[1]))
    assert [row["score"] for row in careful] == pytest.approx([row["score"] for row in plain], abs=0.05)

    monkeypatch.setattr(quantising, "MOST_LOSS", -0.5)
    assert command("cls_core.export", "model", "--onnx", "lossy", "--int8") == 1 and not Path("lossy").exists()
