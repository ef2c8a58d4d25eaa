"""Finds what a study has left on disk and in MLflow, and removes it. Whatever clstune did not write stays."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cls_core.config.fields import as_list
from cls_core.config.files import read_stored_config
from cls_core.config.schema import DATA_PATH_KEYS
from cls_core.models.trained_rows import TRAINED_ROWS
from cls_core.runtime.errors import InputError, WorkFailed, first_line
from cls_core.runtime.files import PARTIAL_SUFFIX, megabytes
from cls_core.tasks.saved_model import ACCEPTANCE, CONFIG, EXACT_CONFIG, MANIFEST, METRICS, PROFILE, WEIGHTS
from tune.study.files import BEST_CONFIG
from tune.study.record import KEPT_DATA, REPORT, SHARED_REPORT, Study, study_names
from tune.study.store import DATABASE
from tune.tracking.local_store import follow_folder, own_folder, own_store, registry_uri, tracking_uri
from tune.tracking.mlflow_model import registered_models
from tune.tracking.tracker import STUDY_TAG, without_credentials

_OF_A_STUDY = (
    *(REPORT, SHARED_REPORT, BEST_CONFIG, EXACT_CONFIG, f".*{PARTIAL_SUFFIX}", f".*{PARTIAL_SUFFIX}/**/*", ".cache/*"),
    *("states/*.pt", "predictions/*.npz", "failures/*.txt", "retrained/retrain-*.json", f"{DATABASE}-*"),
)
_OF_A_MODEL = (
    *(WEIGHTS, CONFIG, EXACT_CONFIG, METRICS, MANIFEST, ACCEPTANCE, PROFILE, TRAINED_ROWS),
    *("request.json", "checkpoint.pt", "graph.json"),
)
_MODEL_FOLDERS = ("model", "weights/*", "retrained/*", "retrained/*/seed-*")


def _files_in(folder: Path, patterns: Sequence[str] = ("**/*",)) -> list[Path]:
    """None that a link to another folder leads to."""
    found = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return [path for path in found if path.parent.resolve().is_relative_to(folder.resolve())]


def _study_files(study: Study) -> list[Path]:
    """The record comes last, so that an interrupted removal can be asked for again."""
    patterns = [*_OF_A_STUDY, *(f"{folder}/{name}" for folder in _MODEL_FOLDERS for name in _OF_A_MODEL)]
    for manifest in _files_in(study.folder, [f"{folder}/{MANIFEST}" for folder in _MODEL_FOLDERS]):
        with suppress(ValueError):
            # The first format listed no files.
            names = json.loads(manifest.read_bytes()).get("sizes", ["encoder/*"])
            patterns += [
                (manifest.parent / name).relative_to(study.folder).as_posix() for name in names if ".." not in name
            ]
    return [*dict.fromkeys(_files_in(study.folder, patterns)), study.folder / DATABASE]


def _kept_rows(study: Study) -> set[Path]:
    """The folders with copies of the tables that it, or a retraining of it, was given."""
    settings = [study.definition.base]
    for path in study.folder.glob(f"retrained/**/{CONFIG}"):
        with suppress(InputError):
            settings.append(read_stored_config(path).flat())
    paths = (Path(path) for one in settings for key in DATA_PATH_KEYS for path in as_list(one.get(key)) or ())
    return {folder for path in paths for folder in (path, path.parent) if folder.parent == KEPT_DATA.resolve()}


def _rows_in_use(names: Sequence[str]) -> set[Path]:
    try:
        return {folder for name in names for folder in _kept_rows(Study(name))}
    except InputError:
        return set(KEPT_DATA.resolve().glob("*"))  # a study that cannot be read may need any


@dataclass
class Removal:
    """What is to go, as lines for the user and as things to remove."""

    lines: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    # Those that are then removed too, as far as they are empty.
    folders: list[Path] = field(default_factory=list)
    client: Any = None
    model_ids: list[str] = field(default_factory=list)
    run_ids: list[str] = field(default_factory=list)

    def _add(self, folder: Path | None, files: list[Path], what: str) -> None:
        self.files += files
        self.folders += [folder] if folder else []
        self.lines.append(f"  {what}" + f", {megabytes(files):,.1f} MB" * bool(files))

    def _runs(self, study: Study) -> Iterator[Any]:
        experiments, token = [experiment.experiment_id for experiment in self.client.search_experiments()], None
        query = f"tags.`{STUDY_TAG}` = '{study.header.id if own_store() else study.header.shared_id}'"
        while experiments:
            yield from (page := self.client.search_runs(experiments, query, page_token=token))
            if not (token := page.token):
                return

    def _add_tracked(self, study: Study) -> None:
        runs, is_any_registered = list(self._runs(study)), False
        for parent in (run.info for run in runs if run.data.tags.get("kind") == "study"):
            logged = self.client.search_logged_models([parent.experiment_id], f"source_run_id = '{parent.run_id}'")
            registered = registered_models(self.client, logged, parent.run_id)
            is_any_registered |= bool(registered)
            self.lines += [
                f"  stays: the MLflow model {model.model_id}, which is or may be registered, and the runs"
                for model in registered
            ]
            for model in (model for model in logged if model not in registered and model.tags.get("study")):
                self.model_ids.append(model.model_id)
                folder = own_folder(model.artifact_location)
                self._add(folder, _files_in(folder) if folder else [], f"the MLflow model {model.model_id}")
            if not registered and (folder := own_folder(parent.artifact_uri)):
                self._add(folder, _files_in(folder, (REPORT, BEST_CONFIG)), "the report in MLflow")
        if runs and not is_any_registered:
            self.run_ids += [run.info.run_id for run in runs]
            self.lines.append(f"  {len(runs):,} MLflow run(s), which go to its bin")

    def add(self, study: Study, spared_rows: set[Path]) -> None:
        self.lines.append(f"{study.name}:")
        if self.client:
            self._add_tracked(study)
        for folder in sorted(_kept_rows(study) - spared_rows - set(self.folders)):
            self._add(
                folder,
                _files_in(folder, ("*.jsonl", "*.parquet")),
                f"the copy of its rows in {KEPT_DATA / folder.name}",
            )
        self._add(study.folder, files := _study_files(study), "its folder, with its models and its report")
        if others := len(set(_files_in(study.folder)) - set(files)):
            self.lines.append(f"  stays: {others:,} file(s) in that folder that clstune did not write")

    def carry_out(self) -> None:
        for model_id in self.model_ids:
            self.client.delete_logged_model(model_id)
        for run_id in self.run_ids:
            self.client.delete_run(run_id)
        for file in self.files:
            file.unlink(missing_ok=True)
        for folder in self.folders:
            for inner in (*sorted(folder.rglob("*"), reverse=True), folder):
                with suppress(OSError):
                    inner.rmdir()


def plan_removal(studies: Sequence[Study]) -> Removal:
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    follow_folder()
    spared = _rows_in_use([name for name in study_names() if name not in {study.name for study in studies}])
    try:
        has_store = not (store := own_store()) or store.exists()
        removal = Removal(client=MlflowClient(tracking_uri(), registry_uri()) if has_store else None)
        for study in studies:
            removal.add(study, spared)
    except MlflowException as error:
        cause = without_credentials(first_line(error), tracking_uri())[:300]
        raise WorkFailed(f"MLflow cannot say what it holds of the studies ({cause}). Nothing was removed.") from None
    return removal
