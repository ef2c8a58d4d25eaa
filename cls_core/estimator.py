"""One training as a scikit-learn classifier, for `cross_val_score`, pipelines and the like."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from cls_core.config.fields import Role
from cls_core.config.files import flatten, load_config
from cls_core.config.schema import TextConfig
from cls_core.data.frames import as_path
from cls_core.models.folder import model_files
from cls_core.prediction.predictor import Predictor
from cls_core.runs.training_run import fit, prepared
from cls_core.runtime.files import write_files
from cls_core.runtime.outputs import output_folder
from cls_core.scoring.spelling import label_key


def _rows(texts: Any) -> np.ndarray:
    rows = np.asarray(texts, dtype=object)
    return rows[:, None] if rows.ndim == 1 else rows


class TextClassifier(ClassifierMixin, BaseEstimator):
    """A single-label classifier. `X` holds texts, or rows of text columns, and `y` has one class for each.

    Args:
        config: A run config or its path, such as a study's best_config.yaml.
        overrides: Settings to change, by dotted or nested key.
    """

    def __init__(
        self, config: str | Path | Mapping[str, Any] | None = None, overrides: Mapping[str, Any] | None = None
    ) -> None:
        self.config, self.overrides = config, overrides

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        check_consistent_length(X, y, sample_weight)
        check_classification_targets(labels := column_or_1d(y))
        table = pd.DataFrame(_rows(X)).add_prefix("text_")
        # What a config says of some file's columns and marks does not hold for these rows.
        defaults = TextConfig().flat()
        settings = {key: defaults[key] for key in TextConfig.keys_with(Role.ROWS) if key != "data.dev_fraction"}
        settings.update({"data.text": list(table), "data.label": "label", "data.problem": "single_label"})
        settings.update({"data.similar_labels": "keep", "data.no_label": [], "data.outliers": "keep"})
        table["label"] = labels
        if sample_weight is not None:
            table["weight"], settings["data.weight"] = np.asarray(sample_weight), "weight"
        with as_path(table) as data:
            config = load_config(self.config, {**flatten(self.overrides or {}), **settings}, data)
            config, dataset = prepared(config, keeps_path=False)
        self.classes_, self.files_ = np.unique(labels), model_files(fit(config, dataset), config)
        self.__dict__.pop("_predictor", None)
        return self

    def save(self, folder: str | Path) -> None:
        """As a model folder, which every command takes."""
        check_is_fitted(self)
        with output_folder(Path(folder), "model") as draft:
            write_files(draft, self.files_)

    @cached_property
    def _predictor(self) -> Predictor:
        with tempfile.TemporaryDirectory(prefix="clstune-", ignore_cleanup_errors=True) as scratch:
            self.save(folder := Path(scratch, "model"))
            return Predictor(folder)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_predictor"}

    def _scores(self, X: Any, offsets: Sequence[float]) -> np.ndarray:
        model = self._predictor
        scores = model.problem.shifted(
            model.scores(model.task.as_inputs(model.network, _rows(X), model.columns)), offsets
        )
        columns = {label_key(name): column for column, name in enumerate(model.problem.names)}
        return np.pad(scores, ((0, 0), (0, 1)))[:, [columns.get(label_key(name), -1) for name in self.classes_]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """One column for each of `classes_`. A class whose rows were all blank has zeros."""
        return self._scores(X, ())

    def predict(self, X: Any) -> np.ndarray:
        """The class that suits `train.metric`. Under `macro_f1` that may be a rarer one than the likeliest."""
        return self.classes_[self._scores(X, self._predictor.calibration.offsets).argmax(axis=1)]
