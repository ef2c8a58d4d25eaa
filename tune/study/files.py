"""The files beside a study's record: each run's model, state and predictions. What is kept is decided elsewhere."""

import io
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.files import config_yaml
from cls_core.runtime.files import PARTIAL_SUFFIX, link_or_copy, remove, replacing, write_file, write_folder
from cls_core.scoring.problem import ScoredRows
from cls_core.tasks.saved_model import CONFIG, EXACT_CONFIG, METRICS, is_model_folder
from tune.study.migrations import upgrade_predictions
from tune.study.record import Study
from tune.study.runs import Run

BEST_CONFIG = "best_config.yaml"


class RunFiles:
    """`model/` in the study's folder is a link to the weights that it offers."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.root, self.offered = study.folder / "weights", study.folder / "model"
        self._configs_of: Run | None = None

    def folder(self, run: Run) -> Path:
        return self.root / run.file_stem

    def has_model(self, run: Run) -> bool:
        return run.outcome is not None and is_model_folder(self.folder(run))

    def save_model(self, run: Run, files: Mapping[str, Any]) -> None:
        # The driver's configs, whose paths are the user's and not a worker's.
        configs = {CONFIG: config_yaml(run.config), EXACT_CONFIG: config_yaml(run.exact_config)}
        write_folder(self.folder(run), {**files, **configs})

    def offer(self, run: Run) -> None:
        """Link the run's model to `model/`, and write its configs."""
        source, metrics = self.folder(run), self.offered / METRICS
        if not metrics.exists() or metrics.read_bytes() != (source / METRICS).read_bytes():
            with replacing(self.offered) as draft:
                shutil.copytree(source, draft, copy_function=link_or_copy)
        configs = {} if run is self._configs_of else {BEST_CONFIG: run.config, EXACT_CONFIG: run.exact_config}
        for name, config in configs.items():
            path, content = self.study.folder / name, config_yaml(config)
            if not path.exists() or path.read_bytes() != content:
                write_file(path, content)
        self._configs_of = run

    def keep_only(self, models: Iterable[Run], states: Iterable[Run]) -> None:
        """Delete our other models and states, and what a kill has left. A user's own files stay."""
        kept = {*map(self.folder, models), *map(self.state_path, states)}
        ours = (".", *{f"{run.kind}-" for run in self.study.runs.values()})
        found = [
            *self.root.glob("*"),
            *self.study.folder.glob("states/*"),
            *self.study.folder.glob(f".*{PARTIAL_SUFFIX}"),
        ]
        for path in found:
            if path not in kept and path.name.startswith(ours):
                remove(path)

    def state_path(self, run: Run) -> Path:
        return self.study.folder / "states" / f"{run.file_stem}.pt"

    def _predictions_path(self, run: Run, rows: str) -> Path:
        # With the id, so that nothing is taken from an earlier study of this name.
        return self.study.folder / "predictions" / f"{run.file_stem}.{rows}.{self.study.header.id[:8]}.npz"

    def save_predictions(self, run: Run, predictions: ScoredRows, rows: str = "held") -> None:
        """`rows` is `held` for the rows that the run was scored on in the search, or `test`."""
        np.savez_compressed(content := io.BytesIO(), **predictions.arrays())  # type: ignore[arg-type]
        write_file(self._predictions_path(run, rows), content.getvalue())

    def has_predictions(self, run: Run, rows: str = "held") -> bool:
        return self._predictions_path(run, rows).exists()

    def predictions(self, run: Run, rows: str = "held", is_whole: bool = False) -> ScoredRows | None:
        """Unless they are to be whole, without the shortfalls, which every resample would copy."""
        if not self.has_predictions(run, rows):
            return None
        with np.load(self._predictions_path(run, rows)) as stored:
            return ScoredRows(
                **upgrade_predictions({key: stored[key] for key in stored if is_whole or key != "shortfalls"})
            )

    def clear(self, run: Run) -> None:
        """Remove what an earlier run of this name has left, apart from its state."""
        for path in (self.folder(run), *(self._predictions_path(run, rows) for rows in ("held", "test"))):
            remove(path)
