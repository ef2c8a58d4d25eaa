"""A saved model, ready to predict and to be scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.sections import Column
from cls_core.data.dataset import Columns, Inputs, Split
from cls_core.data.reading import Source
from cls_core.models.explaining import Explainer
from cls_core.models.folder import load_network
from cls_core.runtime.device import Runtime
from cls_core.runtime.errors import InputError
from cls_core.scoring.acceptance import Rule
from cls_core.scoring.problem import Outcomes, Problem
from cls_core.tasks.catalogue import task_for
from cls_core.tasks.saved_model import read_acceptance, read_description
from cls_core.training.inference import BLOCK_ROWS, infer, infer_readings

Prediction = dict[str, Any]


@dataclass(frozen=True)
class Scores:
    """How a model did on some labelled rows."""

    rows: int
    metrics: dict[str, float]
    per_class: list[dict[str, Any]]
    confusions: list[dict[str, Any]]
    notes: Sequence[str] = ()
    # Under a least precision: the share of the rows that were accepted, and of those that were right.
    accepted: dict[str, float | None] | None = None

    @classmethod
    def of(cls, outcomes: Outcomes, targets: np.ndarray, problem: Problem) -> "Scores":
        tables = problem.per_class(outcomes.predicted, targets), problem.confusions(outcomes.predicted, targets)
        return cls(len(targets), problem.score(outcomes, targets), *tables)


class Predictor:
    """What `cls_core.load` returns."""

    def __init__(self, folder: Path, *, device: str = "auto", precision: str = "auto") -> None:
        self.folder, description = folder.resolve(), read_description(folder)
        self.config, self.problem = description.config, description.problem
        self.columns, self.calibration = description.columns, description.calibration
        self.runtime = Runtime.choose(device, precision)
        if precision == "auto" and self.runtime.precision != description.exact_config.train.precision:
            self.runtime = replace(self.runtime, precision="fp32")
        self.task = task_for(self.config)
        self.network = load_network(folder, description)
        self.network.cast_for_inference(self.runtime.dtype)
        self.network.to(self.runtime.device).eval()
        self._explainer = Explainer(self.network, self.runtime, description)

    def _rule(self, min_precision: float | None) -> Rule | None:
        return None if min_precision is None else read_acceptance(self.folder).rule(min_precision)

    def predict(
        self, inputs: Any, *, top_k: int | None = None, min_precision: float | None = None, explain: bool = False
    ) -> list[Prediction]:
        """One prediction for each text of a list, each pair of a list, or each node of a graph folder.

        With `min_precision`, a row that is not accepted has no `label`, and keeps its best one as `guess`.
        """
        found = self.task.as_inputs(self.network, inputs, self.columns)
        return self._predictions(found, top_k, self._rule(min_precision), explain)

    def _source(self, path: str | Path, chosen: Columns, encoding: str | None) -> Source:
        return Source(path, self.columns, chosen, encoding, self.problem, self.config.data)

    def predict_file(
        self,
        path: str | Path,
        *,
        top_k: int | None = None,
        min_precision: float | None = None,
        explain: bool = False,
        keep: Sequence[Column] = (),
        text_columns: Sequence[Column] = (),
        encoding: str | None = None,
    ) -> Iterator[Prediction]:
        """One prediction for each row, in order, a block of rows at a time. `-` is standard input."""
        source, rule = (
            replace(self._source(path, Columns(tuple(text_columns)), encoding), keep=keep),
            self._rule(min_precision),
        )
        for inputs in self.task.read_inputs(self.network, source, BLOCK_ROWS):
            yield from self._predictions(inputs, top_k, rule, explain)

    def read_labelled(
        self,
        path: str | Path,
        *,
        text_columns: Sequence[Column] = (),
        label_column: Column | None = None,
        encoding: str | None = None,
    ) -> tuple[Split, Problem, list[str]]:
        """The rows of a file that can be scored, the problem with any labels that the model lacks, and notes."""
        source = self._source(path, Columns(tuple(text_columns), label_column), encoding)
        return self.task.read_labelled(self.network, source, self.problem)

    def evaluate(self, path: str | Path, *, min_precision: float | None = None, **reading: Any) -> Scores:
        """`reading` holds the options of `read_labelled`."""
        rule = self._rule(min_precision)
        split, problem, notes = self.read_labelled(path, **reading)
        outcomes = self.outcomes(split)
        scores = replace(Scores.of(outcomes, split.targets, problem), notes=notes)
        if rule is None or outcomes.certainty is None or outcomes.familiarity is None:
            return scores
        accepted = rule.accepts(outcomes.certainty, outcomes.familiarity)
        right = ~problem.mistakes(outcomes.predicted, split.targets)
        precision = float(right[accepted].mean()) if accepted.any() else None
        return replace(scores, accepted={"coverage": float(accepted.mean()), "precision": precision})

    def outcomes(self, split: Split) -> Outcomes:
        readings = self._readings(split.inputs)
        return self.problem.judge(readings[:, :-1], split.targets, self.calibration, familiarity=readings[:, -1])

    def _readings(self, inputs: Inputs) -> np.ndarray:
        return infer_readings(self.network, self.network.encode(inputs), self.runtime)

    def logits(self, inputs: Inputs) -> np.ndarray:
        return infer(self.network, self.network.encode(inputs), self.runtime)

    def scores(self, inputs: Inputs) -> np.ndarray:
        """Calibrated probabilities, or one column of regression values."""
        return self.problem.scores(self.logits(inputs).astype(float), self.calibration)

    def _answers(self, inputs: Inputs, top_k: int | None, rule: Rule | None) -> list[Prediction]:
        """Of inputs that are not blank. How familiar they are is worked out only for a rule."""
        problem, readings = self.problem, self._readings(inputs) if rule else self.logits(inputs)
        scores = problem.scores(readings[:, : problem.outputs].astype(float), self.calibration)
        answers = [
            {"label": problem.spell(decision), "score": problem.confidence(chances, decision)}
            for decision, chances in zip(problem.decide(scores, self.calibration), scores, strict=True)
        ]
        if rule:
            accepted = rule.accepts(problem.certainty(scores, self.calibration), readings[:, -1])
            for answer, is_accepted in zip(answers, accepted, strict=True):
                answer.update(guess=answer["label"], label=answer["label"] if is_accepted else None)
        for answer, chances in zip(answers, scores, strict=True) if top_k else ():
            likeliest = np.argsort(-chances, kind="stable")[:top_k]
            answer["top"] = [{"label": problem.names[i], "score": round(float(chances[i]), 6)} for i in likeliest]
        return answers

    def _predictions(self, inputs: Inputs, top_k: int | None, rule: Rule | None, explain: bool) -> list[Prediction]:
        if top_k is not None and (not self.problem.names or top_k < 1):
            raise InputError("The top k labels need a model that predicts labels, and a k from 1 up.")
        wanted = {"label": True, "score": True, "guess": rule, "top": top_k, "words": explain, "nearest": explain}
        empty = dict.fromkeys(name for name, is_wanted in wanted.items() if is_wanted)
        predictions = [
            {f"input_{name}" if name in empty else name: cell for name, cell in inputs.identify(row).items()} | empty
            for row in range(len(inputs))
        ]
        filled = [row for row in range(len(inputs)) if not inputs.is_blank(row)]
        for start in range(0, len(filled), BLOCK_ROWS):
            rows = filled[start : start + BLOCK_ROWS]
            block = inputs.take(rows)
            reasons = self._explainer.explain(block) if explain else [{}] * len(rows)
            for row, answer, reason in zip(rows, self._answers(block, top_k, rule), reasons, strict=True):
                predictions[row].update(answer, **reason)
        return predictions
