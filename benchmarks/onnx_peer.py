"""Prints the texts per second of sentence-transformers' ONNX back end: `python onnx_peer.py ENCODER < texts.json`.

It runs in the peer's own environment, so it imports nothing of ours.
"""

import json
import statistics
import sys
import timeit

from sentence_transformers import SentenceTransformer

if __name__ == "__main__":
    texts, model = json.load(sys.stdin), SentenceTransformer(sys.argv[1], backend="onnx")
    print(len(texts) / statistics.median(timeit.repeat(lambda: model.encode(texts), repeat=3, number=1)))
