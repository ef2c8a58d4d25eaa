"""Labels a JSON list of texts from standard input with an exported folder, where clstune cannot be imported."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np


def by_onnxruntime(folder: Path, texts: list[str]) -> list[str]:
    import onnxruntime
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    names, found = json.loads((folder / "labels.json").read_bytes())["labels"], {}
    by_length = sorted(texts, key=len)
    for start in range(0, len(texts), 16):
        encoded = tokenizer.encode_batch(batch := by_length[start : start + 16])
        feed = {"input_ids": [e.ids for e in encoded], "attention_mask": [e.attention_mask for e in encoded]}
        (scores,) = session.run(None, {name: np.array(rows) for name, rows in feed.items()})
        found.update(zip(batch, scores.argmax(axis=1), strict=True))
    return [str(names[found[text]]) for text in texts]


def by_sentence_transformers(folder: Path, texts: list[str]) -> list[str]:
    from sentence_transformers import SentenceTransformer

    names = json.loads((folder / "config.json").read_bytes())["id2label"]
    return [names[str(number)] for number in SentenceTransformer(str(folder)).encode(texts).argmax(axis=1)]


if __name__ == "__main__":
    if find_spec("cls_core"):
        sys.exit("clstune can be imported here, so this would prove nothing.")
    export = Path(sys.argv[1])
    run = by_onnxruntime if (export / "model.onnx").exists() else by_sentence_transformers
    print(json.dumps(run(export, json.load(sys.stdin))))
