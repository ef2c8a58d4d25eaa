"""Compares a model's predictions on new, unlabelled rows with those on its held-out rows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cls_core.data.dataset import BLOCK_ROWS, Inputs
from cls_core.data.near_duplicates import find_groups
from cls_core.data.reading import Source
from cls_core.data.texts import Texts
from cls_core.prediction.answering import filled_rows
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.display import Tabular
from cls_core.runtime.errors import InputError, listing
from cls_core.scoring.drift import UNFAMILIAR_BELOW, UNSURE_BELOW, Profile
from cls_core.tasks.saved_model import read_profile

_EXAMPLES, _EXAMPLE_CHARACTERS = 10, 300
_FEW_ROWS = 100


@dataclass(frozen=True)
class Drift(Tabular):
    """What `monitor` returns. Each figure has its value `now` and on the `held_out` rows."""

    drifted: bool
    # A sentence for each signal that has changed.
    alarms: list[str]
    rows: int
    unfamiliar: dict[str, float]
    confidence: dict[str, float]
    # That of `now` is an estimate.
    accuracy: dict[str, float]
    # Each `label` with its shares and whether it has `changed`, the largest change first.
    labels: list[dict[str, Any]]
    # The least familiar inputs, each with its `text`, `label` and `familiarity`.
    examples: list[dict[str, Any]]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<Drift: {self._caption()}>"

    def _table(self) -> dict[str, Any]:
        return {"data": self.labels}

    def _caption(self) -> str:
        return " ".join(self.alarms) or f"These {self.rows:,} rows look like the held-out ones."


@dataclass
class _Tally:
    """Sums over the blocks, so that memory does not grow with the file."""

    model: Predictor
    profile: Profile
    rows: int = 0
    # Near-duplicates within a block count as one.
    distinct: int = 0
    certainty: float = 0.0
    sums: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(("labels", "unfamiliar", "unsure"), 0))
    examples: list[dict[str, Any]] = field(default_factory=list)

    def add(self, inputs: Inputs) -> None:
        problem, profile, (scores, certainty, familiarity) = (
            self.model.problem,
            self.profile,
            self.model.signals(inputs),
        )
        predicted = problem.decide(scores, self.model.calibration)
        groups = find_groups(inputs) if isinstance(inputs, Texts) else np.arange(len(inputs))
        firsts = np.unique(groups, return_index=True)[1]
        self.rows, self.distinct = self.rows + len(inputs), self.distinct + len(firsts)
        self.certainty += float(certainty.sum())
        self.sums["labels"] += problem.support(predicted)
        self.sums["unfamiliar"] += (familiarity[firsts, None] < np.take(profile.familiarity, UNFAMILIAR_BELOW)).sum(
            axis=0
        )
        self.sums["unsure"] += (certainty[firsts, None] < np.take(profile.certainty, UNSURE_BELOW)).sum(axis=0)
        found = [
            {
                "text": inputs.describe(row)[:_EXAMPLE_CHARACTERS],
                "label": problem.spell(predicted[row]),
                "familiarity": round(float(familiarity[row]), 4),
            }
            for row in firsts[np.argsort(familiarity[firsts])[:_EXAMPLES]]
            if familiarity[row] < profile.familiarity[UNFAMILIAR_BELOW[-1]]
        ]
        by_text = {example["text"]: example for example in (*self.examples, *found)}
        self.examples = sorted(by_text.values(), key=lambda example: example["familiarity"])[:_EXAMPLES]

    def _low_rows(self, signal: str, percentiles: tuple[int, ...]) -> list[str]:
        usual, found = np.divide(percentiles, 100).clip(1 / (self.profile.rows + 1)), self.sums[signal] / self.distinct
        risen = np.flatnonzero(self.profile.has_risen(usual, found, self.distinct, len(usual)))
        return [
            f"{found[i]:.1%} of the texts are as {signal} as only {usual[i]:.1%} of the held-out ones."
            for i in risen[:1]
        ]

    def _labels(self) -> list[dict[str, Any]]:
        usual, found = np.array(self.profile.predicted_shares), self.sums["labels"] / self.rows
        sides = ((usual, found), (1 - usual, 1 - found))
        changed = np.any(
            [self.profile.has_risen(old, new, self.distinct, 2 * len(usual)) for old, new in sides], axis=0
        )
        return [
            {
                "label": self.model.problem.names[i],
                "now": found[i].item(),
                "held_out": usual[i].item(),
                "changed": changed[i].item(),
            }
            for i in np.argsort(-np.abs(found - usual), kind="stable")
        ]

    def drift(self, notes: list[str]) -> Drift:
        profile, labels, confidence = self.profile, self._labels(), self.certainty / self.rows
        alarms = [*self._low_rows("unfamiliar", UNFAMILIAR_BELOW), *self._low_rows("unsure", UNSURE_BELOW)]
        if moved := [
            f"{row['label']} {row['now']:.1%} (was {row['held_out']:.1%})" for row in labels if row["changed"]
        ]:
            alarms.append(f"The mix of labels has changed: {listing(moved, 5)}.")
        # Calibrated confidence moves as accuracy does, as long as the rows are of known classes.
        estimate = min(max(profile.accuracy + confidence - profile.mean_certainty, 0), 1)
        figures = [
            (float(self.sums["unfamiliar"][0] / self.distinct), UNFAMILIAR_BELOW[0] / 100),
            (confidence, profile.mean_certainty),
            (estimate, profile.accuracy),
        ]
        unfamiliar, certainty, accuracy = ({"now": now, "held_out": usual} for now, usual in figures)
        if min(self.distinct, profile.rows) < _FEW_ROWS:
            notes = [
                *notes,
                f"With {self.distinct:,} distinct new rows and {profile.rows:,} held out, only a large change shows.",
            ]
        return Drift(bool(alarms), alarms, self.rows, unfamiliar, certainty, accuracy, labels, self.examples, notes)


def measure_drift(model: Predictor, source: Source) -> Drift:
    """Rows that the model was trained on are left out, since it is too sure of them."""
    tally, seen = _Tally(model, read_profile(model.folder)), 0
    for block in model.task.read_inputs(model.network, source, BLOCK_ROWS):
        is_seen = model.was_trained_on(block)
        seen, new = seen + int(is_seen.sum()), block.take(np.flatnonzero(~is_seen))
        for rows in filled_rows(new):
            tally.add(new.take(rows))
    if not tally.rows:
        raise InputError(f"{source.path} has no text that is new to the model. Give rows that it was not trained on.")
    return tally.drift([f"Left out {seen:,} row(s) that the model was trained on."] if seen else [])
