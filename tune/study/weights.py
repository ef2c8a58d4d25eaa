"""The few models that a study keeps on disk, and the one that it offers."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from cls_core.config.files import config_yaml
from cls_core.models import folder as model_folder
from cls_core.runtime.files import PARTIAL_SUFFIX, link_or_copy, remove, replacing, write_file, write_folder
from tune.study.record import Study
from tune.study.runs import Run
from tune.study.settings import Confirm


class Weights:
    """Keeps every trial that confirmation could make the winner: the best few and base."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.root = study.folder / "weights"
        self.offered = study.folder / "model"
        # Also without confirmation, so that it can be turned on afterwards.
        self.count = max(Confirm().top, study.settings.confirm.top if study.settings.confirm else 0)

    def folder(self, trial: Run) -> Path:
        return self.root / f"trial-{trial.number}"

    def has(self, trial: Run) -> bool:
        return model_folder.is_complete(self.folder(trial))

    def _best(self) -> list[Run]:
        return [trial for trial in self.study.ranked() if trial.number][: self.count]

    def merit_to_beat(self, trial: Run) -> tuple[float, float] | None:
        """None if the trial's weights are kept whatever it scores."""
        best = self._best()
        return best[-1].merit if trial.number and len(best) == self.count else None

    def store(self, trial: Run, files: Mapping[str, bytes]) -> None:
        bar = self.merit_to_beat(trial)
        if self.study.may_win(trial) and (bar is None or trial.merit > bar):
            # The driver's config, whose paths are the user's and not a worker's.
            write_folder(self.folder(trial), {**files, model_folder.CONFIG: config_yaml(trial.config)})

    def offer(self, trial: Run) -> None:
        """Link the trial's model to `model/`, and write its config."""
        source, config = self.folder(trial), self.study.folder / "best_config.yaml"
        if not self.has(trial):
            return
        metrics = self.offered / model_folder.METRICS
        if not metrics.exists() or metrics.read_bytes() != (source / model_folder.METRICS).read_bytes():
            with replacing(self.offered) as draft:
                shutil.copytree(source, draft, copy_function=link_or_copy)
        if not config.exists() or config.read_bytes() != config_yaml(trial.config):
            write_file(config, config_yaml(trial.config))

    def tidy(self) -> None:
        """Offer the leader, and only then delete what is superseded or was left by a kill."""
        leader = self.study.leader()
        kept = {self.root / "trial-0", *map(self.folder, self._best())}
        if leader:
            self.offer(leader)
            kept.add(self.folder(leader))
        for path in [*self.root.glob("*"), *self.study.folder.glob(f".*{PARTIAL_SUFFIX}")]:
            if path not in kept:
                remove(path)
