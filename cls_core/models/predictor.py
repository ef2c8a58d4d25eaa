"""A saved model, ready to predict and to be scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.sections import Column
from cls_core.data.dataset import Columns, Inputs, Split
from cls_core.data.reading import Source
from cls_core.models.folder import load_network
from cls_core.runtime.device import Runtime
from cls_core.runtime.errors import InputError
from cls_core.scoring.problem import Outcomes, Problem
from cls_core.tasks.catalogue import task_for
from cls_core.tasks.saved_model import read_description
from cls_core.training.inference import BLOCK_ROWS, infer

Prediction = dict[str, Any]


@dataclass(frozen=True)
class Scores:
    """How a model did on some labelled rows."""

    rows: int
    metrics: dict[str, float]
    per_class: list[dict[str, Any]]
    confusions: list[dict[str, Any]]
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, outcomes: Outcomes, targets: np.ndarray, problem: Problem) -> "Scores":
        tables = problem.per_class(outcomes.predicted, targets), problem.confusions(outcomes.predicted, targets)
        return cls(len(targets), problem.score(outcomes, targets), *tables)


class Predictor:
    """What `cls_core.load` returns."""

    def __init__(self, folder: Path, *, device: str = "auto", precision: str = "auto") -> None:
        description = read_description(folder)
        self.config, self.problem = description.config, description.problem
        self.columns, self.calibration = description.columns, description.calibration
        self.runtime = Runtime.choose(device, precision)
        if precision == "auto" and self.runtime.precision != description.exact_config.train.precision:
            self.runtime = replace(self.runtime, precision="fp32")
        self.task = task_for(self.config)
        self.network = load_network(folder, description)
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
        source = Source(path, self.columns, Columns(tuple(text_columns)), encoding, self.problem, self.config.data)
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
        chosen = Columns(tuple(text_columns), label_column)
        source = Source(path, self.columns, chosen, encoding, self.problem, self.config.data)
        split, problem, notes = self.task.read_labelled(self.network, source, self.problem)
        return replace(Scores.of(self.outcomes(split), split.targets, problem), notes=notes)

    def outcomes(self, split: Split) -> Outcomes:
        return self.problem.judge(self.logits(split.inputs), split.targets, self.calibration)

    def logits(self, inputs: Inputs) -> np.ndarray:
        return infer(self.network, self.network.encode(inputs), self.runtime)

    def scores(self, inputs: Inputs) -> np.ndarray:
        """Calibrated probabilities, or one column of regression values."""
        return self.problem.scores(self.logits(inputs).astype(float), self.calibration)

    def _predictions(self, inputs: Inputs, top_k: int | None) -> list[Prediction]:
        problem = self.problem
        if top_k is not None and (not problem.names or top_k < 1):
            raise InputError("The top k labels need a model that predicts labels, and a k from 1 up.")
        empty = {"label": None, "score": None, **({"top": None} if top_k else {})}
        predictions = [{**inputs.identify(row), **empty} for row in range(len(inputs))]
        filled = [row for row in range(len(inputs)) if not inputs.is_blank(row)]
        for start in range(0, len(filled), BLOCK_ROWS):
            rows = filled[start : start + BLOCK_ROWS]
            scores = self.scores(inputs.take(rows))
            for row, decision, chances in zip(rows, problem.decide(scores, self.calibration), scores, strict=True):
                predictions[row].update(label=problem.spell(decision), score=problem.confidence(chances, decision))
                if top_k:
                    predictions[row]["top"] = [
                        {"label": problem.names[index], "score": round(float(chances[index]), 6)}
                        for index in np.argsort(-chances, kind="stable")[:top_k]
                    ]
        return predictions
