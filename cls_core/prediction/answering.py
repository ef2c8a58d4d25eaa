"""From scores to the predictions that a user gets, whatever computes the scores. Imports no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cls_core.config.sections import Column, Data
from cls_core.data.dataset import BLOCK_ROWS, Columns, Inputs
from cls_core.data.frames import as_path, is_table
from cls_core.runtime.display import Tabular
from cls_core.runtime.errors import InputError
from cls_core.scoring.problem import Calibration, Problem

if TYPE_CHECKING:
    from cls_core.data.reading import Source

Prediction = dict[str, Any]


class Predictions(list[Prediction], Tabular):
    """A list. Its frame has the index of the pandas object that was given, and so joins back to it."""

    def __init__(self, predictions: Iterable[Prediction] = (), index: Any = None) -> None:
        super().__init__(predictions)
        self._index = index

    def _table(self) -> dict[str, Any]:
        return {"data": list(self), "index": self._index}


class Answerer(ABC):
    """What a model folder's predictor and an exported folder's have in common."""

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
    def _check_precision(self, min_precision: float) -> None:
        """Refuse one that the model cannot keep."""

    @abstractmethod
    def _judged(self, inputs: Inputs, min_precision: float | None) -> tuple[np.ndarray, np.ndarray | None]:
        """The scores and, under a least precision, which rows are accepted."""

    @abstractmethod
    def _reasons(self, inputs: Inputs) -> list[dict[str, Any]]: ...

    def predict(
        self, inputs: Any, *, top_k: int | None = None, min_precision: float | None = None, explain: bool = False
    ) -> Predictions:
        """Return one prediction for each input.

        Args:
            inputs: A list of texts or of pairs, a DataFrame, a Dataset, or a graph's folder.
            top_k: Add this many likeliest labels, as `top`.
            min_precision: Decline the rows that are too unsure for it. They keep their best label as `guess`.
            explain: Add the words that counted most, and the nearest training rows.
        """
        index = inputs.index if hasattr(inputs, "iloc") else None
        if not is_table(inputs):
            return Predictions(self._predictions(self._as_inputs(inputs), top_k, min_precision, explain), index)
        with as_path(inputs if len(inputs) else None) as path:
            found = self.predict_file(path, top_k=top_k, min_precision=min_precision, explain=explain) if path else []
            return Predictions(found, index)

    def _source(self, path: str | Path, chosen: Columns, encoding: str | None, keep: Sequence[Column] = ()) -> Source:
        # The readers' libraries take long to import, and a text on the command line needs none.
        from cls_core.data.reading import Source

        return Source(path, self.columns, chosen, encoding, self.problem, self.data, keep)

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
        """Yield one prediction for each row, in order. The file is read a block of rows at a time.

        Args:
            path: A file in any data format, or `-` for standard input.
            top_k: As in `predict`.
            min_precision: As in `predict`.
            explain: As in `predict`.
            keep: Columns to repeat in each prediction, such as an id.
            text_columns: The columns with the text, by name or number. Left out, those of the training.
            encoding: The file's encoding. Left out, it is detected.
        """
        for inputs in self._read_inputs(self._source(path, Columns(tuple(text_columns)), encoding, keep)):
            yield from self._predictions(inputs, top_k, min_precision, explain)

    def _answers(self, inputs: Inputs, top_k: int | None, min_precision: float | None) -> list[Prediction]:
        """Of inputs that are not blank."""
        problem, (scores, accepted) = self.problem, self._judged(inputs, min_precision)
        answers = [
            {"label": problem.spell(decision), "score": problem.confidence(chances, decision)}
            for decision, chances in zip(problem.decide(scores, self.calibration), scores, strict=True)
        ]
        for answer, is_accepted in zip(answers, accepted, strict=True) if accepted is not None else ():
            answer.update(guess=answer["label"], label=answer["label"] if is_accepted else None)
        for answer, chances in zip(answers, scores, strict=True) if top_k else ():
            likeliest = np.argsort(-chances, kind="stable")[:top_k]
            answer["top"] = [{"label": problem.names[i], "score": round(float(chances[i]), 6)} for i in likeliest]
        return answers

    def _predictions(
        self, inputs: Inputs, top_k: int | None, min_precision: float | None, explain: bool
    ) -> list[Prediction]:
        if top_k is not None and (not self.problem.names or top_k < 1):
            raise InputError("The top k labels need a model that predicts labels, and a k from 1 up.")
        if min_precision is not None:
            self._check_precision(min_precision)
        asked = {"guess": min_precision, "top": top_k, "words": explain, "nearest": explain}
        empty = dict.fromkeys(["label", "score", *(name for name, is_asked in asked.items() if is_asked)])
        predictions = [
            {f"input_{name}" if name in empty else name: cell for name, cell in inputs.identify(row).items()} | empty
            for row in range(len(inputs))
        ]
        filled = [row for row in range(len(inputs)) if not inputs.is_blank(row)]
        for start in range(0, len(filled), BLOCK_ROWS):
            rows = filled[start : start + BLOCK_ROWS]
            block = inputs.take(rows)
            reasons = self._reasons(block) if explain else [{}] * len(rows)
            for row, answer, reason in zip(rows, self._answers(block, top_k, min_precision), reasons, strict=True):
                predictions[row].update(answer, **reason)
        return predictions
