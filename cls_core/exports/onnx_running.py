"""Predicts from a folder that `export --onnx` wrote. Imports no torch, and so starts several times sooner."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from cls_core.config.migrations import upgrade_manifest
from cls_core.config.sections import TextData
from cls_core.data.dataset import BLOCK_ROWS, Columns, Inputs
from cls_core.data.texts import Texts, texts_from_values
from cls_core.prediction.answering import Answerer
from cls_core.runtime.errors import InputError, reading
from cls_core.scoring.acceptance import UNFAMILIAR, UNSURE, Limits, Recalls, Rule, read_recalls
from cls_core.scoring.kinds import problem_from_json
from cls_core.scoring.problem import Calibration

if TYPE_CHECKING:
    from cls_core.data.reading import Source

GRAPH, TOKENIZER, DESCRIPTION = "model.onnx", "tokenizer.json", "clstune_onnx.json"
ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_BATCH_TOKENS = 512


def require_packages(*names: str) -> None:
    if not all(map(find_spec, names)):
        raise InputError('ONNX needs the `onnx` extra. In the clone, run: pip install ".[onnx]"')


def encode(tokenizer: Tokenizer, texts: Texts) -> list[Encoding]:
    rows: list[Any] = [row if len(row) > 1 else row[0] for row in zip(*texts.columns, strict=True)]
    return tokenizer.encode_batch_fast(rows)


def as_feed(encodings: Sequence[Encoding], names: Sequence[str], texts: Texts) -> dict[str, np.ndarray]:
    """Of those texts' encodings, which are equally long."""
    feed = {name: np.array([getattr(e, ENCODING_FIELDS[name]) for e in encodings], np.int64) for name in names}
    return feed if texts.attributes is None else {**feed, "attributes": texts.attributes}


class Session:
    """A graph with its tokenizer."""

    def __init__(self, graph: Path) -> None:
        import onnxruntime

        with reading(graph):
            self._session = onnxruntime.InferenceSession(str(graph), providers=["CPUExecutionProvider"])
        with reading(graph.with_name(TOKENIZER)):
            self._tokenizer = Tokenizer.from_file(str(graph.with_name(TOKENIZER)))
            self._padding = {name: (self._tokenizer.padding or {})[name] for name in ("pad_id", "pad_token")}
        self._tokenizer.no_padding()

    def run(self, texts: Texts, batch_tokens: int = _BATCH_TOKENS) -> list[np.ndarray]:
        """Each output of the graph. Like-sized texts go together, so that little is padding."""
        encodings = encode(self._tokenizer, texts)
        names = [entry.name for entry in self._session.get_inputs() if entry.name in ENCODING_FIELDS]
        waiting = order = np.argsort([-len(encoding) for encoding in encodings], kind="stable")
        found = []
        while len(waiting):
            width = len(encodings[waiting[0]])
            rows, waiting = np.split(waiting, [max(1, batch_tokens // width)])
            for row in rows:
                encodings[row].pad(width, **self._padding)
            found.append(self._session.run(None, as_feed([encodings[row] for row in rows], names, texts.take(rows))))
        return [np.concatenate(parts)[np.argsort(order)] for parts in zip(*found, strict=True)]


class OnnxPredictor(Answerer):
    """What `cls_core.load_onnx` returns."""

    def __init__(self, folder: Path) -> None:
        require_packages("onnxruntime")
        if not (folder / DESCRIPTION).is_file():
            raise InputError(f"{folder} has no {DESCRIPTION}. Write it again with: clstune export --onnx")
        self.folder = folder
        with reading(folder / DESCRIPTION):
            stored = upgrade_manifest(json.loads((folder / DESCRIPTION).read_bytes()), folder)
            self.problem, self.columns = problem_from_json(stored["labels"]), Columns.from_json(stored["columns"])
            self.calibration, self.data = Calibration(**stored["calibration"]), TextData(sheet=stored["sheet"])
            self._min_precision, self._least_certainty = stored["min_precision"], stored.get("certainty") or math.inf
            self._recalls = dict(stored.get("recalls", ()))
        self._session = Session(folder / GRAPH)

    def _as_inputs(self, values: Any) -> Inputs:
        return texts_from_values(values, self.columns)

    def _read_inputs(self, source: Source) -> Iterator[Inputs]:
        from cls_core.data.reading import read_texts

        return read_texts(source, BLOCK_ROWS)

    def rule(self, min_precision: float | None = None, min_recall: Recalls | None = None) -> Rule:
        if min_precision not in (None, self._min_precision):
            raise InputError(
                f"{self.folder} was not exported for that precision. Export it with --min-precision {min_precision:g}."
            )
        if self._recalls and min_recall and read_recalls(min_recall, self.problem) != self._recalls:
            raise InputError(
                f"{self.folder} was exported for another least recall. Export it for this one, or for none."
            )
        if min_precision and not min_recall:
            return Rule(self.calibration, Limits(self._least_certainty, -math.inf))
        return super().rule(min_precision, None if self._recalls else min_recall)

    def _judged(self, inputs: Inputs, limits: Limits | None) -> tuple[np.ndarray, np.ndarray | None]:
        assert isinstance(inputs, Texts)
        outputs = self._session.run(inputs)
        scores = self.problem.shifted(outputs[0].astype(float), np.negative(self.calibration.offsets))
        if limits is None:
            return scores, None
        # The graph says only whether a row is accepted. One that is declined although it is sure must be unfamiliar.
        is_sure = self.problem.certainty(scores, self.calibration) >= limits.certainty
        return scores, np.select([outputs[1], is_sure], ["", UNFAMILIAR], UNSURE)

    def _explanations(self, inputs: Inputs, calibration: Calibration) -> list[dict[str, Any]]:
        raise InputError(f"{self.folder} is an ONNX export, which cannot explain. Give the model folder.")
