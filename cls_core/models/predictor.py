"""A saved model, ready to predict and to be scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.schema import Column
from cls_core.data.dataset import Columns, Inputs, Split
from cls_core.models.folder import load_network, read_description
from cls_core.runtime.device import Runtime, keep_freed_memory
from cls_core.runtime.errors import InputError
from cls_core.scoring import metrics
from cls_core.scoring.decisions import decide, judge, probabilities
from cls_core.tasks.interface import Source, task_for
from cls_core.training.inference import BLOCK_ROWS, infer

Prediction = dict[str, Any]


@dataclass(frozen=True)
class Scores:
    rows: int
    metrics: dict[str, float]
    per_class: list[dict[str, Any]]
    confusions: list[dict[str, Any]]
    notes: Sequence[str] = ()


class Predictor:
    def __init__(self, folder: Path, *, device: str = "auto", precision: str = "auto") -> None:
        keep_freed_memory()
        description = read_description(folder)
        self.config, self.labels = description.config, description.labels
        self.columns, self.calibration = description.columns, description.calibration
        self.runtime = Runtime.choose(device, precision)
        if precision == "auto" and self.runtime.precision != self.config.train.precision:
            self.runtime = replace(self.runtime, precision="fp32")
        self.task = task_for(self.config)
        self.network = load_network(folder, self.config, self.labels)
        self.network.cast_for_inference(self.runtime.dtype)
        self.network.to(self.runtime.device).eval()

    def predict(self, inputs: Any, *, top_k: int | None = None) -> list[Prediction]:
        """One prediction for each text of a list, each pair of a list, or each node of a graph folder."""
        return self._predictions(self.task.as_inputs(self.network, inputs, self.columns), top_k)

    def predict_file(
        self,
        path: str | Path,
        *,
        top_k: int | None = None,
        text_columns: Sequence[Column] = (),
        encoding: str | None = None,
    ) -> Iterator[Prediction]:
        """One prediction for each row, in order and in constant memory. `-` is standard input."""
        source = Source(path, self.columns, Columns(tuple(text_columns)), encoding)
        for inputs in self.task.read_inputs(self.network, source, BLOCK_ROWS):
            yield from self._predictions(inputs, top_k)

    def evaluate(
        self,
        path: str | Path,
        *,
        text_columns: Sequence[Column] = (),
        label_column: Column | None = None,
        encoding: str | None = None,
    ) -> Scores:
        source = Source(path, self.columns, Columns(tuple(text_columns), label_column), encoding)
        split, notes = self.task.read_labelled(self.network, source, self.labels)
        return replace(self.score(split), notes=notes)

    def score(self, split: Split, logits: np.ndarray | None = None) -> Scores:
        logits = self.logits(split.inputs) if logits is None else logits
        outcomes = judge(logits, split.targets, self.labels, self.calibration)
        return Scores(
            len(split),
            metrics.score(outcomes, split.targets, self.labels),
            metrics.per_class(outcomes.predicted, split.targets, self.labels),
            metrics.confusions(outcomes.predicted, split.targets, self.labels),
        )

    def logits(self, inputs: Inputs) -> np.ndarray:
        return infer(self.network, self.network.encode(inputs), self.runtime)

    def outputs(self, logits: np.ndarray) -> np.ndarray:
        """Calibrated probabilities, or one column of regression values."""
        if self.labels.problem == "regression":
            return decide(logits, self.labels, self.calibration)[:, None]
        return probabilities(logits, self.labels, self.calibration.temperature)

    def _predictions(self, inputs: Inputs, top_k: int | None) -> list[Prediction]:
        if top_k is not None and (self.labels.problem == "regression" or top_k < 1):
            raise InputError("The top k labels need a model that predicts labels, and a k from 1 up.")
        empty = {"label": None, "score": None, **({"top": None} if top_k else {})}
        predictions = [{**inputs.identify(row), **empty} for row in range(len(inputs))]
        filled = [row for row in range(len(inputs)) if not inputs.is_blank(row)]
        for start in range(0, len(filled), BLOCK_ROWS):
            rows = filled[start : start + BLOCK_ROWS]
            logits = self.logits(inputs.take(rows))
            decisions = decide(logits, self.labels, self.calibration)
            for row, decision, chance in zip(rows, decisions, self.outputs(logits), strict=True):
                predictions[row]["label"] = self.labels.spell(decision)
                if self.labels.problem != "regression":
                    predictions[row]["score"] = chance[decision].round(6).tolist()
                if top_k:
                    predictions[row]["top"] = [
                        {"label": self.labels.names[index], "score": round(float(chance[index]), 6)}
                        for index in np.argsort(-chance, kind="stable")[:top_k]
                    ]
        return predictions
