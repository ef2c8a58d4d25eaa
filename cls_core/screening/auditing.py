"""Ranks labelled rows by how much a frozen encoder, fitted on the other rows, doubts their labels."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch

from cls_core.config.schema import TextConfig
from cls_core.data.dataset import Dataset, Split
from cls_core.data.near_duplicates import find_groups
from cls_core.data.reading import read_files
from cls_core.data.splitting import folds
from cls_core.encoders.catalogue import best_single_encoder
from cls_core.encoders.hub import with_encoder
from cls_core.runtime.cli import say
from cls_core.runtime.display import Tabular
from cls_core.screening.variants import FROZEN
from cls_core.tasks.catalogue import prepare_dataset
from cls_core.training.kernel_ridge import LEAVE_OUT_ROWS, fit_kernel_head, leave_out
from cls_core.training.loop import Trainer
from cls_core.training.loss import Loss

# On many rows, each fold gets a head with only so many anchors, unless that leaves a class too few.
_FOLDS, _ANCHORS, _ANCHORS_PER_CLASS = 5, 1500, 5
# Each pass trusts a row as far as the one before did, so that wrong labels stop vouching for each other.
_PASSES, _LEAST_TRUST = 3, 0.02


@dataclass(frozen=True)
class Audit(Tabular):
    """What `audit` returns."""

    # For every labelled row, the most doubtful first: the file's own columns, `line`, `suggested` and `doubt`.
    rows: list[dict[str, Any]]
    # The same rows, each as its place, text and label.
    labelled: list[tuple[str, str, Any]]
    # Texts that occur with different labels: each label with its place.
    conflicts: list[tuple[str, list[tuple[Any, str]]]]
    # Pairs of classes with the number of rows that were taken for each other, most first.
    confused: list[tuple[Any, Any, int]]

    def __repr__(self) -> str:
        doubted = sum(row["doubt"] > 0.5 for row in self.rows)
        return f"<Audit of {len(self.rows):,} rows: for {doubted:,}, another label is likelier>"

    def _table(self) -> dict[str, Any]:
        return {"data": self.rows}


def _out_of_sample(trainer: Trainer, rows: Split, known: int) -> np.ndarray:
    """Logits for the first `known` rows; those after them are class names."""
    features, layout = trainer.frozen_features(), trainer.network.layout
    loss = Loss(trainer.problem, rows, trainer.settings, torch.device("cpu"))
    if len(rows) <= LEAVE_OUT_ROWS:
        return leave_out(features, layout, rows, known, loss).logits
    sample = np.arange(0, known, max(2, -(-known // LEAVE_OUT_ROWS)))
    ridge = leave_out(features[sample], layout, rows.take(sample), len(sample), loss).ridge
    if len(rows) <= 2 * LEAVE_OUT_ROWS:
        return leave_out(features, layout, rows, known, loss, ridge).logits
    logits = np.zeros((known, trainer.problem.outputs), dtype=np.float32)
    anchors = _ANCHORS if _ANCHORS_PER_CLASS * trainer.problem.outputs <= _ANCHORS else None
    for kept, held in folds(trainer.dataset, _FOLDS):
        head = fit_kernel_head(features[kept].__getitem__, layout, rows.take(kept), loss, ridge, anchors)
        logits[held] = torch.cat([head(block) for block in features[held].split(4096)]).numpy()
    return logits


def _doubts(trainer: Trainer) -> tuple[np.ndarray, np.ndarray]:
    """Each row's doubt and suggested target."""
    problem, known, rows = trainer.problem, trainer.dataset.known, trainer.setup.rows
    trust = np.ones(len(rows))
    for _ in range(_PASSES if len(rows) <= 2 * LEAVE_OUT_ROWS else 1):
        logits = _out_of_sample(trainer, replace(rows, weights=trust), len(known))
        calibration = problem.calibrate(logits, known.targets, trainer.settings)
        scores = problem.scores(logits.astype(float), calibration)
        doubts = problem.doubts(scores, known.targets)
        trust[: len(known)] = np.clip(2 * (1 - doubts), _LEAST_TRUST, 1)
    return doubts, problem.decide(scores, replace(calibration, offsets=[]))


def audit_rows(config: TextConfig, asked: set[str]) -> Audit:
    """`asked` holds the keys that the user set; for the others, the audit has defaults of its own."""
    files = read_files(config.data, keep_cells=True)
    problem = reduce(lambda found, rows: found.meeting(rows.cells), files.rows.values(), files.problem)
    problem = problem.with_unseen_as_known()
    parts = [
        Split(rows.texts, problem.encode(rows.cells, rows.place), np.empty(len(rows))) for rows in files.rows.values()
    ]
    everything = reduce(Split.joined, parts)
    # By text alone: another row of the same customer is fair evidence on a label.
    everything = replace(everything, groups=find_groups(everything.inputs))  # type: ignore[arg-type]
    dataset = Dataset(everything, everything.take(np.empty(0, int)), None, problem, files.columns)
    own = {"model.name": best_single_encoder(everything.inputs), "model.pool_layers": "top", "data.label_names": True}
    config = config.replace({**{key: value for key, value in own.items() if key not in asked}, **FROZEN})
    config = with_encoder(config, everything.inputs)
    say("\n  ".join([f"Auditing {len(everything):,} rows with {config.model.name}.", *files.notes]))
    trainer = Trainer(config, prepare_dataset(dataset, [config]))
    with trainer.runtime.active():
        doubts, suggested = _doubts(trainer)

    origins = [(rows, index) for rows in files.rows.values() for index in range(len(rows))]
    records, labelled = [], []
    for row in np.argsort(-doubts, kind="stable").tolist():
        rows, index = origins[row]
        ours = {"file": rows.table.source} if len(files.rows) > 1 else {}
        ours |= {
            "line": rows.numbers[index],
            "suggested": problem.spell(suggested[row]),
            "doubt": round(doubts[row], 4),
        }
        records.append({f"input_{k}" if k in ours else str(k): cell for k, cell in rows.record(index).items()} | ours)
        labelled.append((rows.place(index), everything.inputs.describe(row), problem.spell(everything.targets[row])))

    by_text = defaultdict(list)
    for row, key in enumerate(everything.inputs.keys()):
        by_text[key].append(row)
    conflicts = [
        (
            everything.inputs.describe(same[0]),
            [(problem.spell(everything.targets[r]), origins[r][0].place(origins[r][1])) for r in same],
        )
        for same in by_text.values()
        if len(same) > 1 and len(np.unique(everything.targets[same], axis=0)) > 1
    ]
    pairs: dict[tuple[Any, ...], int] = defaultdict(int)
    for cell in problem.confusions(suggested, everything.targets):
        if cell["true"] != cell["predicted"]:
            pairs[tuple(sorted((cell["true"], cell["predicted"]), key=str))] += cell["count"]
    confused = [(first, second, count) for (first, second), count in sorted(pairs.items(), key=lambda pair: -pair[1])]
    return Audit(records, labelled, conflicts, confused)
