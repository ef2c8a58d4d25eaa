"""Why a model said what it said: the words whose removal moves its answer, and the nearest training rows."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from cls_core.data.dataset import Split
from cls_core.data.splitting import sample_rows
from cls_core.data.texts import Texts
from cls_core.models.trained_rows import TrainedRows
from cls_core.runtime.device import Runtime
from cls_core.runtime.errors import InputError
from cls_core.scoring.problem import Calibration, Problem
from cls_core.tasks.catalogue import read_dataset
from cls_core.tasks.interface import Network
from cls_core.tasks.saved_model import Description
from cls_core.training.inference import infer

# In scripts without spaces, each character.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|(?:(?![\u3040-\u30ff\u4e00-\u9fff])[\w'’])+")
# A longer text is removed several words at a time, which keeps its cost to this many predictions.
_MOST_SPANS = 100
_WORDS_SHOWN, _ROWS_SHOWN, _MOST_TRAINING_ROWS = 5, 3, 10_000


class Explainer:
    """It reads the model's training data once, if that is still where the config says."""

    def __init__(
        self, network: Network, runtime: Runtime, description: Description, trained: TrainedRows | None
    ) -> None:
        self.trained = trained
        self.network, self.runtime, self.description = network, runtime, description

    def _spans(self, texts: list[str]) -> list[tuple[int, int, int]]:
        """Each one's column, start and end."""
        spans = []
        for column, text in enumerate(texts):
            words = list(_WORD.finditer(text))
            size = max(1, -(-len(words) * len(texts) // _MOST_SPANS))
            spans += [(column, words[i].start(), words[i : i + size][-1].end()) for i in range(0, len(words), size)]
        return spans

    def _words(self, row: Texts, calibration: Calibration) -> dict[str, list[dict[str, Any]]]:
        """A word's weight is what the answer's log-odds, or a regression's value, lose without it."""
        texts = [column[0] for column in row.columns]
        spans, columns = self._spans(texts), tuple([text] for text in texts)
        for column, start, end in spans:
            for index, text in enumerate(texts):
                columns[index].append(f"{text[:start]} {text[end:]}" if index == column else text)
        variants = replace(row.take([0] * len(columns[0])), columns=columns)
        logits = infer(self.network, self.network.encode(variants), self.runtime).astype(float)
        problem = self.description.problem
        scores, words = problem.scores(logits, calibration), [texts[column][start:end] for column, start, end in spans]
        outputs = [int(problem.shifted(scores[:1], calibration.offsets).argmax())]
        if problem.takes_several:
            outputs = np.flatnonzero(problem.decide(scores[:1], calibration)[0]).tolist() or outputs
        found: dict[str, list[dict[str, Any]]] = {"for": [], "against": []}
        for output in outputs:
            support = problem.evidence(scores[:, output])
            weights = (support[0] - support[1:]).round(4)
            label = {"label": problem.names[output]} if problem.takes_several else {}
            for side, sign in (("for", 1), ("against", -1)):
                strongest = np.argsort(-sign * weights, kind="stable")[:_WORDS_SHOWN]
                found[side] += [
                    {"word": words[i], "weight": float(weights[i]), **label} for i in strongest if sign * weights[i] > 0
                ]
        return found

    def _directions(self, texts: Any) -> torch.Tensor:
        features = infer(self.network, self.network.encode(texts), self.runtime, None, self.network.features)
        return functional.normalize(torch.from_numpy(features) - self.network.head.centre.cpu(), dim=1)

    @cached_property
    def _training_rows(self) -> tuple[Split, Problem, torch.Tensor] | None:
        if self.trained is None:
            return None
        try:
            dataset = read_dataset(self.description.config)
        except InputError:
            return None
        # The file may have been changed or replaced since.
        rows = dataset.known.take(np.flatnonzero(self.trained.contains(dataset.known.inputs)))
        if not rows:
            return None
        rows = rows.take(sample_rows(rows, dataset.problem, _MOST_TRAINING_ROWS))
        return rows, dataset.problem, self._directions(rows.inputs)

    def _nearest(self, direction: torch.Tensor) -> list[dict[str, Any]]:
        assert self._training_rows is not None
        rows, problem, directions = self._training_rows
        likeness, found = (directions @ direction).topk(min(_ROWS_SHOWN, len(rows)))
        return [
            {
                "text": rows.inputs.describe(row),
                "label": problem.spell(rows.targets[row]),
                "line": None if rows.lines is None else int(rows.lines[row]),
                "similarity": round(value, 4),
            }
            for value, row in zip(likeness.tolist(), found.tolist(), strict=True)
        ]

    def explain(self, inputs: Any, calibration: Calibration) -> list[dict[str, Any]]:
        if not isinstance(inputs, Texts):
            raise InputError("Only a text model has words to explain by. Leave out --explain.")
        found = [{"words": self._words(inputs.take([row]), calibration)} for row in range(len(inputs))]
        if self._training_rows is None:
            return found
        directions = self._directions(inputs)
        return [{**entry, "nearest": self._nearest(row)} for entry, row in zip(found, directions, strict=True)]
