"""From scores to the predictions that a user gets, whatever computes the scores. Imports no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cls_core.config.sections import Column, Data
from cls_core.data.dataset import BLOCK_ROWS, Columns, Inputs
from cls_core.data.frames import as_path, is_table
from cls_core.runtime.display import Tabular
from cls_core.runtime.errors import InputError
from cls_core.scoring.acceptance import Acceptance, Limits, Recalls, Rule
from cls_core.scoring.problem import Calibration, Problem
from cls_core.tasks.saved_model import read_acceptance

if TYPE_CHECKING:
    import pandas as pd

    from cls_core.data.reading import Source

Prediction = dict[str, Any]
_ROWS_IN_A_REPR = 10


class Predictions(list[Prediction], Tabular):
    """A list. Its frame has the index of the pandas object that was given, and so joins back to it."""

    def __init__(self, predictions: Iterable[Prediction] = (), index: Any = None) -> None:
        super().__init__(predictions)
        self._index = index

    def __repr__(self) -> str:
        rest = f", ... {len(self) - _ROWS_IN_A_REPR:,} more" * (len(self) > _ROWS_IN_A_REPR)
        return f"{self[:_ROWS_IN_A_REPR]!r}"[:-1] + f"{rest}]"

    def _table(self) -> dict[str, Any]:
        return {"data": list(self), "index": self._index}


def _index_of(inputs: Any) -> Any:
    return inputs.index if hasattr(inputs, "iloc") else None


def filled_rows(inputs: Inputs) -> list[list[int]]:
    """The rows that are not blank, in blocks."""
    filled = [row for row in range(len(inputs)) if not inputs.is_blank(row)]
    return [filled[start : start + BLOCK_ROWS] for start in range(0, len(filled), BLOCK_ROWS)]


class Answerer(ABC):
    """What a model folder's predictor and an exported folder's have in common."""

    folder: Path
    problem: Problem
    columns: Columns
    calibration: Calibration
    # How its training data was read.
    data: Data

    @abstractmethod
    def _as_inputs(self, values: Any) -> Inputs: ...

    @abstractmethod
    def _read_inputs(self, source: Source) -> Iterator[Inputs]: ...

    @abstractmethod
    def _judged(self, inputs: Inputs, limits: Limits | None) -> tuple[np.ndarray, np.ndarray | None]:
        """The scores and, under `limits`, why each row is declined."""

    @abstractmethod
    def _explanations(self, inputs: Inputs, calibration: Calibration) -> list[dict[str, Any]]: ...

    def __repr__(self) -> str:
        labels = f", {len(self.problem.names):,} labels" if self.problem.names else ""
        return f"<{type(self).__name__} {self.folder}: {self.problem.kind.replace('_', '-')}{labels}>"

    @cached_property
    def _acceptance(self) -> Acceptance:
        return read_acceptance(self.folder)

    def rule(self, min_precision: float | None = None, min_recall: Recalls | None = None) -> Rule:
        """How the model decides under these options of `predict`. The rule's `notes` say what a least recall costs."""
        if min_precision is None and not min_recall:
            return Rule(self.calibration)
        return self._acceptance.rule(self.problem, self.calibration, min_precision, min_recall)

    def source(self, path: str | Path, text_columns: Sequence[Column] = (), encoding: str | None = None) -> Source:
        """A file, to be read as the model's training data was."""
        # The readers' libraries take long to import, and a text on the command line needs none.
        from cls_core.data.reading import Source

        return Source(path, self.columns, Columns(tuple(text_columns)), encoding, self.problem, self.data)

    def _blocks(self, inputs: Any) -> Iterator[Inputs]:
        if not is_table(inputs):
            yield self._as_inputs(inputs)
        elif len(inputs):
            with as_path(inputs) as path:
                yield from self._read_inputs(self.source(path))

    def predict(
        self,
        inputs: Any,
        *,
        top_k: int | None = None,
        min_precision: float | None = None,
        min_recall: Recalls | None = None,
        explain: bool = False,
    ) -> Predictions:
        """Return one prediction for each input.

        Args:
            inputs: A list of texts or of pairs, a DataFrame, a Dataset, or a graph's folder.
            top_k: Add this many likeliest labels, as `top`.
            min_precision: Decline the rows that are too unsure for it. They keep their best label as `guess`.
            min_recall: Give a class to as many rows as it takes to find this share of it, as in `{"abuse": 0.9}`.
            explain: Add the words that counted most, and the nearest training rows.
        """
        rule = self.rule(min_precision, min_recall)
        found = (row for block in self._blocks(inputs) for row in self._predictions(block, top_k, rule, explain))
        return Predictions(found, _index_of(inputs))

    def predict_proba(self, inputs: Any) -> pd.DataFrame:
        """Return the calibrated probabilities, with a column for each label. An input without a text gets NaN.

        Args:
            inputs: As in `predict`.
        """
        import pandas as pd

        if not self.problem.names:
            raise InputError("A regression has no probabilities. Use predict.")
        parts = [np.empty((0, self.problem.outputs))]
        for block in self._blocks(inputs):
            parts.append(np.full((len(block), self.problem.outputs), np.nan))
            for rows in filled_rows(block):
                parts[-1][rows] = self._judged(block.take(rows), None)[0]
        return pd.DataFrame(np.concatenate(parts), _index_of(inputs), self.problem.names)

    def predict_file(
        self,
        path: str | Path,
        *,
        top_k: int | None = None,
        min_precision: float | None = None,
        min_recall: Recalls | None = None,
        explain: bool = False,
        keep: Sequence[Column] = (),
        text_columns: Sequence[Column] = (),
        encoding: str | None = None,
    ) -> Iterator[Prediction]:
        """Yield one prediction for each row, in order. The file is read a block of rows at a time.

        Args:
            path: A file in any data format, or `-` for standard input.
            top_k: As in `predict`.
            min_precision: As in `predict`.
            min_recall: As in `predict`.
            explain: As in `predict`.
            keep: Columns to repeat in each prediction, such as an id.
            text_columns: The columns with the text, by name or number. Left out, those of the training.
            encoding: The file's encoding. Left out, it is detected.
        """
        rule = self.rule(min_precision, min_recall)
        for inputs in self._read_inputs(replace(self.source(path, text_columns, encoding), keep=keep)):
            yield from self._predictions(inputs, top_k, rule, explain)

    def _answers(self, inputs: Inputs, top_k: int | None, rule: Rule) -> list[Prediction]:
        """Of inputs that are not blank."""
        problem, (scores, reasons) = self.problem, self._judged(inputs, rule.limits)
        answers = [
            {"label": problem.spell(decision), "score": problem.confidence(chances, decision)}
            for decision, chances in zip(problem.decide(scores, rule.calibration), scores, strict=True)
        ]
        for answer, reason in zip(answers, reasons.tolist(), strict=True) if reasons is not None else ():
            answer.update(guess=answer["label"], label=None if reason else answer["label"], reason=reason or None)
        for answer, chances in zip(answers, scores, strict=True) if top_k else ():
            likeliest = np.argsort(-chances, kind="stable")[:top_k]
            answer["top"] = [{"label": problem.names[i], "score": round(float(chances[i]), 6)} for i in likeliest]
        return answers

    def _predictions(self, inputs: Inputs, top_k: int | None, rule: Rule, explain: bool) -> list[Prediction]:
        if top_k is not None and (not self.problem.names or top_k < 1):
            raise InputError("The top k labels need a model that predicts labels, and a k from 1 up.")
        asked = {"guess": rule.limits, "reason": rule.limits, "top": top_k, "words": explain, "nearest": explain}
        empty = dict.fromkeys(["label", "score", *(name for name, is_asked in asked.items() if is_asked)])
        predictions = [
            {f"input_{name}" if name in empty else name: cell for name, cell in inputs.identify(row).items()} | empty
            for row in range(len(inputs))
        ]
        for rows in filled_rows(inputs):
            block = inputs.take(rows)
            explanations = self._explanations(block, rule.calibration) if explain else [{}] * len(rows)
            for row, answer, further in zip(rows, self._answers(block, top_k, rule), explanations, strict=True):
                predictions[row].update(answer, **further)
        return predictions
