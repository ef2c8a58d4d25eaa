"""A saved model, ready to predict and to be scored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.own_metric import is_own, named
from cls_core.config.sections import Column
from cls_core.data.dataset import BLOCK_ROWS, Columns, Inputs, Split
from cls_core.data.frames import as_path, is_path
from cls_core.data.reading import Source
from cls_core.data.texts import Texts
from cls_core.models.folder import load_network
from cls_core.models.trained_rows import TrainedRows
from cls_core.prediction.answering import Answerer
from cls_core.prediction.comparing import DIFFERENT_ROWS, Answers, Comparison, compare
from cls_core.prediction.explaining import Explainer
from cls_core.runtime.device import Runtime
from cls_core.runtime.display import Tabular
from cls_core.runtime.errors import InputError
from cls_core.runtime.terminal import format_metrics
from cls_core.scoring.acceptance import Limits, Recalls
from cls_core.scoring.further_metrics import evaluated_by, scored_by
from cls_core.scoring.problem import Calibration, Problem, ScoredRows
from cls_core.scoring.slices import rows_by_value, score_slices
from cls_core.tasks.catalogue import task_for
from cls_core.tasks.saved_model import read_description
from cls_core.training.inference import infer, read_inputs


@dataclass(frozen=True)
class Scores(Tabular):
    """How a model did on some labelled rows. Its frame has a row for each slice or class, or a regression's metrics."""

    rows: int
    metrics: dict[str, float]
    per_class: list[dict[str, Any]]
    confusions: list[dict[str, Any]]
    notes: Sequence[str] = ()
    # Under a least precision: the share of the rows that were accepted, and of those that were right.
    accepted: dict[str, float | None] | None = None
    # The metrics of always giving these rows' commonest answer.
    baseline: dict[str, float] | None = None
    # Where a column was named: the metric, and each `value` with its `rows`, `score`, `interval` and `worse`.
    metric: str | None = None
    slices: list[dict[str, Any]] | None = None
    # Where another model was given.
    against: Comparison | None = None

    def __repr__(self) -> str:
        return f"<Scores of {self._caption()}>"

    @classmethod
    def of(cls, outcomes: ScoredRows, targets: np.ndarray, problem: Problem) -> "Scores":
        tables = problem.per_class(outcomes.predicted, targets), problem.confusions(outcomes.predicted, targets)
        return cls(len(targets), problem.score(outcomes, targets), *tables, baseline=problem.baseline(targets))

    def _table(self) -> dict[str, Any]:
        return {"data": self.slices or self.per_class or [self.metrics]}

    def _caption(self) -> str:
        return f"{self.rows:,} rows: {format_metrics(self.metrics, self.baseline)}"


def _kept_cells(inputs: Inputs) -> list[Any]:
    if not isinstance(inputs, Texts):
        raise InputError("A graph's nodes have no columns to slice by. Leave out --by.")
    return next(iter(inputs.kept.values()))


class Predictor(Answerer):
    """What `cls_core.load` returns."""

    def __init__(self, folder: Path, *, device: str = "auto", precision: str = "auto") -> None:
        self.folder, description = folder.resolve(), read_description(folder)
        self.config, self.data = description.config, description.config.data
        self.columns, self.calibration = description.columns, description.calibration
        # A model folder may come from anyone, so a function that it names is never imported.
        metric = self.config.train.metric
        self.problem = scored_by(description.problem, None if is_own(metric) else metric)
        self.runtime, self._asked_runtime = (
            Runtime.choose(device, precision),
            {"device": device, "precision": precision},
        )
        if precision == "auto" and self.runtime.precision != description.exact_config.train.precision:
            self.runtime = replace(self.runtime, precision="fp32")
        self.task = task_for(self.config)
        self.network = load_network(folder, description)
        self.network.cast_for_inference(self.runtime.dtype)
        self.network.to(self.runtime.device).eval()
        self.trained_rows = TrainedRows.read(folder)
        self._explainer = Explainer(self.network, self.runtime, description, self.trained_rows)

    def _as_inputs(self, values: Any) -> Inputs:
        return self.task.as_inputs(self.network, values, self.columns)

    def _read_inputs(self, source: Source) -> Iterator[Inputs]:
        return self.task.read_inputs(self.network, source, BLOCK_ROWS)

    def _judged(self, inputs: Inputs, limits: Limits | None) -> tuple[np.ndarray, np.ndarray | None]:
        if limits is None:
            return self.scores(inputs), None
        scores, certainty, familiarity = self.signals(inputs)
        return scores, limits.reasons(certainty, familiarity)

    def signals(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores, and how sure and how familiar each input is."""
        outputs = self._outputs(inputs)
        scores = self.problem.scores(outputs[:, :-1].astype(float), self.calibration)
        return scores, self.problem.certainty(scores, self.calibration), outputs[:, -1]

    def _explanations(self, inputs: Inputs, calibration: Calibration) -> list[dict[str, Any]]:
        return self._explainer.explain(inputs, calibration)

    def read_labelled(
        self,
        path: Any,
        *,
        text_columns: Sequence[Column] = (),
        label_column: Column | None = None,
        encoding: str | None = None,
        by: Column | None = None,
    ) -> tuple[Split, Problem, list[str]]:
        """The rows of a file that can be scored, the problem with any labels that the model lacks, and notes.

        The inputs keep the cells of the column `by`.
        """
        with as_path(path) as file:
            chosen, keep = Columns(tuple(text_columns), label_column), () if by is None else (by,)
            source = replace(self.source(file, (), encoding), chosen=chosen, keep=keep, kept_by="--by")
            return self.task.read_labelled(self.network, source, self.problem)

    def was_trained_on(self, inputs: Inputs) -> np.ndarray:
        """False throughout for a model that has no record of its training rows."""
        return self.trained_rows.contains(inputs) if self.trained_rows else np.zeros(len(inputs), dtype=bool)

    def unseen(self, split: Split, source: object, *others: "Predictor") -> tuple[np.ndarray, list[str]]:
        """The indices of the rows that neither this model nor the others were trained on, and notes on the rest."""
        is_seen, notes = np.zeros(len(split), dtype=bool), []
        for model in (self, *others):
            is_seen |= model.was_trained_on(split.inputs)
            if not model.trained_rows:
                notes.append(f"{model.folder} has no record of its training rows, so any that are here are scored too.")
        who = "one of the models was" if others else "the model was"
        if is_seen.all():
            name = source if is_path(source) else "the table"
            raise InputError(f"All rows of {name} are rows that {who} trained on. Give rows that are new to it.")
        notes += [f"Left out {is_seen.sum():,} row(s) that {who} trained on."] if is_seen.any() else []
        return np.flatnonzero(~is_seen), notes

    def evaluate(
        self,
        path: Any,
        *,
        min_precision: float | None = None,
        min_recall: Recalls | None = None,
        metric: str | Callable[..., float] | None = None,
        by: Column | None = None,
        against: "Predictor | str | Path | None" = None,
        **reading: Any,
    ) -> Scores:
        """Score the labelled rows that the model was not trained on.

        Args:
            path: A file in any data format, a DataFrame or a Dataset.
            min_precision: Also measure the coverage and precision of the rows that this accepts.
            min_recall: Score the labels that `predict` gives under this.
            metric: One to add, and to score the slices by: a name, `module:function` or a function.
            by: A column, for each of whose values the rows are also scored apart.
            against: Another model or its folder, for the paired difference on the rows that are new to both.
            reading: `text_columns` and `label_column`, by name or number, and the file's `encoding`.
        """
        rule = self.rule(min_precision, min_recall)
        focus = next(iter(rule.recalls), getattr(self.problem, "positive", None))
        split, problem, notes = self.read_labelled(path, by=by, **reading)
        name = named(metric) or (None if is_own(self.config.train.metric) else self.config.train.metric)
        problem = evaluated_by(problem, name := name or problem.metrics[0], focus)
        rows, left_out = self.unseen(split, path)
        split = split.take(rows)
        slices = None if by is None else rows_by_value(_kept_cells(split.inputs), by)
        outcomes = self.outcomes(split, problem, rule.calibration)
        notes = [*notes, *left_out, *problem.metric_notes(), *rule.notes]
        scores = replace(Scores.of(outcomes, split.targets, problem), notes=notes)
        if slices:
            found = score_slices(slices, outcomes, split.targets, split.groups, problem, name, focus)
            scores = replace(scores, metric=name, slices=found)
        if rule.limits:
            accepted = rule.limits.accepts(outcomes.certainty, outcomes.familiarity)
            right = ~problem.mistakes(outcomes.predicted, split.targets)
            precision = float(right[accepted].mean()) if accepted.any() else None
            scores = replace(scores, accepted={"coverage": float(accepted.mean()), "precision": precision})
        if against is None:
            return scores
        other = against if isinstance(against, Predictor) else Predictor(Path(against), **self._asked_runtime)
        ours = Answers.of(split, problem, outcomes)
        return replace(scores, against=self._compared(ours, rows, other, path, problem.plain_metric(name), reading))

    def _compared(
        self, ours: Answers, rows: np.ndarray, other: "Predictor", path: Any, metric: str, reading: dict[str, Any]
    ) -> Comparison:
        """`ours` are for those `rows` of the file."""
        split, problem, _ = other.read_labelled(path, **reading)
        new, notes = other.unseen(split, path, self) if len(split) > rows.max() else (rows[:0], [])
        if not len(new) or not np.isin(new, rows).all():
            raise InputError(DIFFERENT_ROWS)
        theirs = Answers.of(split := split.take(new), problem, other.outcomes(split))
        return replace(compare(ours.take(np.searchsorted(rows, new)), theirs, metric), notes=notes)

    def outcomes(
        self, split: Split, problem: Problem | None = None, calibration: Calibration | None = None
    ) -> ScoredRows:
        """`problem` may carry another metric than the model's, such as a user's."""
        outputs, problem = self._outputs(split.inputs), problem or self.problem
        return problem.judge(
            outputs[:, :-1], split.targets, calibration or self.calibration, familiarity=outputs[:, -1]
        )

    def _outputs(self, inputs: Inputs) -> np.ndarray:
        return read_inputs(self.network, inputs, self.runtime)

    def logits(self, inputs: Inputs) -> np.ndarray:
        if self.network.uses_context:
            return self._outputs(inputs)[:, :-1]
        return infer(self.network, self.network.encode(inputs), self.runtime)

    def scores(self, inputs: Inputs) -> np.ndarray:
        """Calibrated probabilities, or one column of regression values."""
        return self.problem.scores(self.logits(inputs).astype(float), self.calibration)
