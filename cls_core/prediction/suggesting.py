"""Ranks unlabelled rows by how much a model would learn from their labels, holding only the best so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cls_core.config.fields import as_list
from cls_core.config.sections import Column
from cls_core.data.columns import Positions
from cls_core.data.dataset import BLOCK_ROWS
from cls_core.data.formats.table import Row, Table
from cls_core.data.near_duplicates import find_groups
from cls_core.data.reading import Source, read_blocks
from cls_core.data.rows import gather
from cls_core.data.texts import Texts
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.display import Tabular
from cls_core.runtime.errors import InputError
from cls_core.runtime.values import is_empty
from cls_core.tasks.saved_model import PROFILE, read_profile

MOST_ROWS = 100_000
_MACRO_METRICS = ("macro_f1", "roc_auc", "average_precision")


@dataclass(frozen=True)
class Suggestions(Tabular):
    """What `suggest` returns."""

    # The file's own, and an empty one for the label.
    columns: list[str]
    # The most useful first.
    rows: list[dict[str, Any]]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<Suggestions of {len(self.rows):,} rows>"

    def _table(self) -> dict[str, Any]:
        return {"data": self.rows, "columns": self.columns}


@dataclass
class _Shortlist:
    """The best rows so far, best first, of which no two are near-duplicates."""

    size: int
    texts: Texts | None = None
    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    cells: list[Sequence[Any]] = field(default_factory=list)

    def offer(self, texts: Texts, values: np.ndarray, cells: Sequence[Sequence[Any]]) -> None:
        rows = np.flatnonzero(values > (self.values[-1] if len(self.values) == self.size else -np.inf))
        texts = self.texts.joined(texts.take(rows)) if self.texts else texts.take(rows)
        values, cells = (
            np.concatenate([self.values, values[rows]]),
            [*self.cells, *(cells[row] for row in rows.tolist())],
        )
        order = np.argsort(-values, kind="stable")
        best = order[np.sort(np.unique(find_groups(texts)[order], return_index=True)[1])][: self.size]
        self.texts, self.values, self.cells = texts.take(best), values[best], [cells[row] for row in best]


def _class_weights(model: Predictor) -> np.ndarray:
    if model.config.train.metric not in _MACRO_METRICS or not (model.folder / PROFILE).is_file():
        return np.ones(model.problem.outputs)
    profile = read_profile(model.folder)
    # Under such a metric each class counts alike, so one of its rows counts by how few they are.
    return 1 / (np.array(profile.true_shares) + 1 / profile.rows)


def _is_new(model: Predictor, texts: Texts) -> np.ndarray:
    is_known = model.trained_rows.resembles(texts) if model.trained_rows else np.zeros(len(texts), dtype=bool)
    return ~is_known & ~np.array([texts.is_blank(row) for row in range(len(texts))])


def _label_positions(positions: Positions) -> list[int]:
    return list(as_list(positions.label) or ())


def _as_table(
    model: Predictor, table: Table, positions: Positions, chosen: Sequence[Sequence[Any]]
) -> tuple[list[str], list[dict[str, Any]]]:
    """A column without a name gets the one that it had in training, or a usual one."""
    usual = ["text_a", "text_b"] if model.columns.is_pair else ["text"] * (len(positions.text) == 1)
    trained: Sequence[Column] = model.columns.text if all(isinstance(n, str) for n in model.columns.text) else usual
    labels = [name if isinstance(name, str) else "label" for name in as_list(model.columns.label)]
    names = dict(zip(positions.text, map(str, trained), strict=False))
    names.update(zip(_label_positions(positions), labels, strict=False))
    # The columns for nested fields only repeat parts of the others, but one of them may hold the text.
    own, columns = table.width - table.nested, list[str]()
    for position in range(own if max(positions.text) < own else table.width):
        name = (table.names and table.names[position]) or names.get(position, f"column_{position}")
        columns.append(f"{name}_{position}" if name in columns else name)
    labels = [columns[position] for position in _label_positions(positions) if position < len(columns)] or labels
    rows = [dict(zip(columns, cells, strict=False)) | dict.fromkeys(labels, "") for cells in chosen]
    return list(dict.fromkeys([*columns, *labels])), rows


def _has_label(positions: Positions, block: Sequence[Row]) -> np.ndarray:
    places = _label_positions(positions)
    return np.array([any(not is_empty(cells[at]) and cells[at] != [] for at in places) for _, cells in block])


def rank_for_labelling(model: Predictor, source: Source, count: int) -> Suggestions:
    """Rows that have a label already are passed over, unless all have one."""
    if not 0 < count <= MOST_ROWS:
        raise InputError(f"Ask for 1 to {MOST_ROWS:,} rows, and not for {count:,}.")
    if not model.columns.text:
        raise InputError("Rows to label are suggested for text models only.")
    weights, read, found = _class_weights(model), 0, None
    # By whether their rows have a label.
    lists = {False: _Shortlist(count), True: _Shortlist(count)}
    for table, positions, block in read_blocks(source, BLOCK_ROWS):
        texts = gather(table, block, replace(positions, label=None, extras={})).texts
        has_label = _has_label(positions, block)
        is_new, read, found = _is_new(model, texts), read + len(block), (table, positions)
        wants_labelled = not lists[False].cells and not (is_new & ~has_label).any()
        if len(rows := np.flatnonzero(is_new & (has_label == wants_labelled))):
            values = model.problem.closeness(model.scores(new := texts.take(rows)), model.calibration, weights)
            lists[wants_labelled].offer(new, values, [block[row][1] for row in rows])
    if not found or not (chosen := lists[False].cells or lists[True].cells):
        raise InputError(f"{source.path} has no text that is new to the model. Give rows that it was not trained on.")
    notes = [] if lists[False].cells else ["Every new row has a label already. Those are not read, and not copied."]
    notes += [f"Of the {read:,} rows, only {len(chosen):,} are new and unlike each other."] * (len(chosen) < count)
    return Suggestions(*_as_table(model, *found, chosen), notes)
