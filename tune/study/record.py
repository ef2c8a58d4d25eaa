"""The Optuna study on disk: the record of what happened."""

import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.exceptions import StorageInternalError
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError

from cls_core import __version__
from cls_core.config.files import check_format_version, parse_config
from cls_core.runtime.errors import InputError, WorkFailed, first_line, listing, suggestion
from cls_core.runtime.files import digest, replacing
from cls_core.scoring.metrics import direction
from tune.study.compatibility import differences
from tune.study.runs import Conclusion, Outcome, Run
from tune.study.settings import SearchSettings
from tune.study.space import Dimension, Point, Space

STUDY_FORMAT_VERSION = 1
STUDIES = Path("mlruns") / "studies"
REPORT = "report.html"
_DATABASE = "study.db"
_STORAGE_ERRORS = (StorageInternalError, SQLAlchemyError, sqlite3.Error)
_CONFIRMATION = "confirmation:"

optuna.logging.set_verbosity(optuna.logging.ERROR)


def optuna_direction(metric: str) -> StudyDirection:
    return StudyDirection.MAXIMIZE if direction(metric) > 0 else StudyDirection.MINIMIZE


def _storage(folder: Path) -> Any:
    return optuna.storages.get_storage(URL.create("sqlite", database=str(folder / _DATABASE)).render_as_string())


def study_names() -> list[str]:
    """The most recently changed comes last."""
    databases = sorted(STUDIES.glob(f"[!.]*/{_DATABASE}"), key=lambda path: path.stat().st_mtime)
    return [path.parent.name for path in databases]


@contextmanager
def study_lock(name: str) -> Iterator[None]:
    """One driver per study. The system frees the lock when its process dies."""
    STUDIES.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(STUDIES / f".{name}.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another search is running the study {name}. Wait for it, or choose another --name."
        ) from None
    try:
        with held:
            yield
    except _STORAGE_ERRORS as error:
        raise WorkFailed(
            f"Could not write to the study {name} ({first_line(error.__cause__ or error)}). "
            "Free disk space and run the same command again."
        ) from error


class Study:
    """Every change is one database transaction, so a kill leaves a state that the next start can continue."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, (STUDIES / name).resolve()
        if not (self.folder / _DATABASE).is_file():
            names = study_names()
            known = f"Studies here: {listing(names)}." if names else "Run this in the folder where the search ran."
            raise InputError(f"There is no study {name} in {STUDIES}.{suggestion(name, names)} {known}")
        try:
            self.storage = _storage(self.folder)
            self.optuna = optuna.load_study(study_name="study", storage=self.storage)
            self._facts: dict[str, Any] = self.optuna.user_attrs
        except (*_STORAGE_ERRORS, KeyError) as error:
            raise InputError(
                f"{self.folder / _DATABASE} cannot be read ({first_line(error)}). Restore a copy."
            ) from None
        check_format_version(self._facts.get("format_version"), STUDY_FORMAT_VERSION, f"The study {name}")
        self._load()

    def _load(self) -> None:
        self.definition = self._facts["definition"]
        dimensions = [Dimension(**entry) for entry in self.definition["dimensions"]]
        self.space = Space(parse_config(self.definition["base"]), dimensions)
        self.settings = SearchSettings.model_validate(self.definition["settings"])
        self.metric = str(self.space.base.train.metric)
        self.trials: dict[int, Run] = {}
        self._rows: dict[int, int] = {}
        for row in self.optuna.get_trials(deepcopy=False):
            self._rows[row.number] = row._trial_id
            if drawn := row.user_attrs.get("drawn"):
                # Until the row is closed the trial has not finished, and it will run again.
                outcome = Outcome.from_json(row.user_attrs["outcome"]) if row.state.is_finished() else None
                point = self.space.base_point() if row.number == 0 else drawn["point"]
                self.trials[row.number] = Run(row.number, self.space.base, point, outcome, None, drawn["latency_ms"])
        self.confirmations: dict[tuple[int, int], Run] = {}
        for key, stored in self._facts.items():
            if key.startswith(_CONFIRMATION):
                number, seed = map(int, key.removeprefix(_CONFIRMATION).split(":"))
                outcome = Outcome.from_json(stored)
                self.confirmations[number, seed] = replace(self.trials[number], seed=seed, outcome=outcome)

    @classmethod
    def check_continues(cls, name: str, definition: dict[str, Any]) -> "Study | None":
        """The stored study that this definition continues, or None if it starts one."""
        folder = STUDIES / name
        if not (folder / _DATABASE).is_file():
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise InputError(f"{folder} holds something other than a study. Choose another --name.")
            return None
        study = cls(name)
        if study.fact("gave_up"):
            return None  # every trial failed, so there is nothing to keep
        if changed := differences(study.definition, definition):
            raise InputError(
                f"The study {name} began with other settings: {'; '.join(changed)}. Nothing was changed. "
                "Start a new study with --name NAME, or undo the change to continue this one."
            )
        return study

    @classmethod
    def open_for(cls, name: str, definition: dict[str, Any]) -> "Study":
        """Continue or start a study. The caller holds its lock."""
        study = cls.check_continues(name, definition)
        if study is not None:
            if digest(study.definition) != digest(definition):
                study.remember("definition", definition)
                study._load()
            return study
        with replacing(STUDIES / name) as draft:
            draft.mkdir()
            storage = _storage(draft)
            best = optuna_direction(definition["base"]["train.metric"])
            created = optuna.create_study(storage=storage, study_name="study", direction=best)
            versions = {package: version(package) for package in ("torch", "transformers", "ray", "optuna", "mlflow")}
            facts = {"format_version": STUDY_FORMAT_VERSION, "id": uuid.uuid4().hex, "created": time.time()}
            for key, value in {
                **facts,
                "definition": definition,
                "versions": {"clstune": __version__, **versions},
            }.items():
                created.set_user_attr(key, value)
        return cls(name)

    def fact(self, key: str, default: Any = None) -> Any:
        return self._facts.get(key, default)

    def remember(self, key: str, value: Any) -> None:
        self.optuna.set_user_attr(key, value)
        self._facts[key] = value

    def row(self, number: int) -> FrozenTrial:
        return self.storage.get_trial(self._rows[number])

    def next_number(self) -> int:
        """Opens a row for the sampler, or reuses one that was opened and never got its values."""
        number = len(self.trials)
        if number not in self._rows:
            self._rows[number] = self.optuna.ask()._trial_id
        return number

    def start(self, number: int, point: Point, latency_ms: float | None) -> Run:
        self.storage.set_trial_user_attr(self._rows[number], "drawn", {"point": point, "latency_ms": latency_ms})
        self.trials[number] = Run(number, self.space.base, point, latency_ms=latency_ms)
        self.share_with_sampler(self.trials[number])
        return self.trials[number]

    def share_with_sampler(self, trial: Run) -> None:
        known = self.row(trial.number).params
        for dimension in self.space.dimensions:
            # Base may lie outside the space.
            if (
                dimension.key in trial.point
                and dimension.key not in known
                and dimension.contains(trial.point[dimension.key])
            ):
                internal = dimension.distribution.to_internal_repr(dimension.to_optuna(trial.point[dimension.key]))
                self.storage.set_trial_param(self._rows[trial.number], dimension.key, internal, dimension.distribution)

    def finish(self, run: Run, steer_away: bool = False) -> None:
        """Record a run that has its outcome. `steer_away` marks a failure as the values' fault."""
        assert run.outcome is not None
        if run.seed is not None:
            self.remember(f"{_CONFIRMATION}{run.number}:{run.seed}", asdict(run.outcome))
            self.confirmations[run.number, run.seed] = run
            return
        row = self._rows[run.number]
        self.storage.set_trial_user_attr(row, "outcome", asdict(run.outcome))
        if run.state == "pruned" and run.score is not None:
            # TPE ranks a pruned trial by how far it got, and then by its score there.
            self.storage.set_trial_intermediate_value(row, max(run.curve), run.score)
        if steer_away:
            # TPE ignores failed rows, but avoids those that break a constraint.
            optuna.Trial(self.optuna, row).set_constraint("trainable", 1.0)
        states = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
        state = TrialState.PRUNED if steer_away else states[run.state]
        self.storage.set_trial_state_values(row, state, None if run.score is None else [run.score])
        self.trials[run.number] = run

    def finished(self) -> list[Run]:
        return [trial for trial in self.trials.values() if trial.outcome]

    def may_win(self, trial: Run) -> bool:
        limit = self.settings.latency_limit
        return trial.state == "complete" and (limit is None or (trial.latency_ms or 0) <= limit)

    def ranked(self) -> list[Run]:
        """The trials that may win, best first. Of equals, the earlier."""
        return sorted(filter(self.may_win, self.trials.values()), key=lambda trial: trial.merit, reverse=True)

    def basis(self) -> str:
        confirm = self.settings.confirm
        return digest([len(self.finished()), sorted(self.confirmations), confirm and confirm.model_dump()])

    def conclusion(self) -> Conclusion | None:
        """None while the study is unfinished."""
        stored = self.fact("conclusion")
        is_current = stored and stored["basis"] == self.basis() and len(self.finished()) == len(self.trials)
        return Conclusion(**stored) if is_current else None

    def leader(self) -> Run | None:
        """The winner, or the best so far. A confirmed winner stands until a new trial tops all others."""
        ranked, stored = self.ranked(), self.fact("conclusion")
        if stored and ranked and ranked[0].number == stored["top"]:
            return self.trials[stored["winner"]]
        return ranked[0] if ranked else None
