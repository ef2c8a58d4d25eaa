import json
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import cls_core
from cls_core.train import train
from tests.tiny import TOPICS, command, sentence

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("bert", "pair", {"model.pooling": "pooler", "data.truncation": "tail"}),
        ("distilbert", "regression", {"model.pooling": "max", "data.truncation": "head_tail"}),
        ("roberta", "multi_label", {"data.truncation": "chunks", "data.max_chunks": 2, "model.chunk_pooling": "max"}),
        ("mpnet", "single_label", {"model.head": "kernel", "model.pool_layers": "top", "model.prefix": "the new"}),
        ("modernbert", "single_label", {"model.pooling": "attention", "model.pool_layers": [0, 1]}),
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


def test_a_graph_model_and_a_used_folder_are_refused(graph_run, capsys):
    train(overrides=graph_run)
    assert command("cls_core.export", "model", "--onnx", "onnx") == 2 and not Path("onnx").exists()
    assert command("cls_core.export", "model", "--onnx", "model") == 2
    errors = capsys.readouterr().err
    assert "only text models export" in errors and "already holds something" in errors
