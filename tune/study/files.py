"""The files beside a study's record: a few models, the one that it offers, and each run's predictions."""

import io
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cls_core.config.files import config_yaml
from cls_core.runtime.files import PARTIAL_SUFFIX, link_or_copy, remove, replacing, write_file, write_folder
from cls_core.scoring.problem import ScoredRows
from cls_core.tasks.saved_model import CONFIG, EXACT_CONFIG, METRICS, is_model_folder
from cls_core.training.record import Merit
from tune.study.migrations import upgrade_predictions
from tune.study.record import Study
from tune.study.runs import WORST, Kind, Run, State
from tune.study.settings import Confirm

BEST_CONFIG = "best_config.yaml"
NEVER: Merit = (float("inf"), float("inf"))
_OUR_MODELS = re.compile(rf"(trial-\d+|(screen|frozen|final)-.+|\..+{PARTIAL_SUFFIX})")


class Weights:
    """Keeps every model that could be delivered as it is: the best few candidates', base's and the final ones."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.root = study.folder / "weights"
        self.offered = study.folder / "model"
        # Also without confirmation, so that it can be turned on afterwards.
        self.count = max(Confirm().top, study.settings.confirm.top if study.settings.confirm else 0)

    def folder(self, run: Run) -> Path:
        return self.root / run.file_stem

    def has(self, run: Run) -> bool:
        return is_model_folder(self.folder(run))

    def _best(self, kind: Kind) -> list[Run]:
        return [run for run in self.study.ranked(kind) if not run.is_base][: self.count if kind is Kind.TRIAL else 1]

    def merit_to_beat(self, run: Run) -> Merit:
        """What a run must score for its model to be worth sending."""
        if run.kind is Kind.CONFIRM:
            return NEVER
        best = [] if run.is_base or run.kind is Kind.FINAL else self._best(run.kind)
        return best[-1].merit if len(best) == (self.count if run.kind is Kind.TRIAL else 1) else WORST

    def store(self, run: Run, files: Mapping[str, Any]) -> None:
        """Base is kept even if it may not win, since it is scored on test."""
        if run.merit >= self.merit_to_beat(run):
            # The driver's configs, whose paths are the user's and not a worker's.
            configs = {CONFIG: config_yaml(run.config), EXACT_CONFIG: config_yaml(run.exact_config)}
            write_folder(self.folder(run), {**files, **configs})

    def _offer(self, run: Run) -> None:
        """Link the run's model to `model/`, and write its configs."""
        source, metrics = self.folder(run), self.offered / METRICS
        if not metrics.exists() or metrics.read_bytes() != (source / METRICS).read_bytes():
            with replacing(self.offered) as draft:
                shutil.copytree(source, draft, copy_function=link_or_copy)
        for name, config in ((BEST_CONFIG, run.config), (EXACT_CONFIG, run.exact_config)):
            path, content = self.study.folder / name, config_yaml(config)
            if not path.exists() or path.read_bytes() != content:
                write_file(path, content)

    def offered_run(self) -> Run | None:
        """The run that stands for the winner or, where its model was not kept, the best one that has a model."""
        study = self.study
        runs = (study.delivered(), *study.ranked(Kind.SCREEN), *study.ranked())
        return next((run for run in runs if run and self.has(run)), None)

    def tidy(self) -> None:
        """Offer the winner, and only then delete our models that are superseded or were left by a kill."""
        study, offered = self.study, self.offered_run()
        if offered:
            self._offer(offered)
        kept = [offered, study.base, *self._best(Kind.TRIAL), *self._best(Kind.FROZEN)]
        if not study.conclusion():
            kept += [*self._best(Kind.SCREEN), *study.of_kind(Kind.FINAL)]
            kept += [run for run in study.trials if run.state is State.CUT]
        elif offered and offered.config.data.fold_dev:
            # The next winner will be refitted too, so the trials' own weights have no further use.
            kept = [offered]
        folders = {self.folder(run) for run in kept if run}
        for path in [*self.root.glob("*"), *study.folder.glob(f".*{PARTIAL_SUFFIX}")]:
            if path not in folders and _OUR_MODELS.fullmatch(path.name):
                remove(path)

    def _outcomes_path(self, run: Run, rows: str) -> Path:
        # With the id, so that nothing is taken from an earlier study of this name.
        return self.study.folder / "predictions" / f"{run.file_stem}.{rows}.{self.study.header.id[:8]}.npz"

    def save_outcomes(self, run: Run, outcomes: ScoredRows, rows: str = "held") -> None:
        """`rows` is `held` for the rows that the run was scored on in the search, or `test`."""
        content = io.BytesIO()
        np.savez_compressed(content, **outcomes.arrays())  # type: ignore[arg-type]
        write_file(self._outcomes_path(run, rows), content.getvalue())

    def outcomes(self, run: Run, rows: str = "held") -> ScoredRows | None:
        if not (path := self._outcomes_path(run, rows)).exists():
            return None
        with np.load(path) as stored:
            return ScoredRows(**upgrade_predictions(dict(stored)))

    def drop_outcomes(self, run: Run, rows: str) -> None:
        self._outcomes_path(run, rows).unlink(missing_ok=True)
