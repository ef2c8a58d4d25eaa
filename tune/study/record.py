"""The study: the typed record of what was asked and what happened. Everything else is derived from it."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from cls_core import __version__
from cls_core.config.migrations import FORMAT_VERSION
from cls_core.config.schema import RunConfig
from cls_core.runtime.errors import InputError, first_line, listing, suggestion
from cls_core.runtime.files import PARTIAL_SUFFIX, digest, replacing
from tune.study.compatibility import differences
from tune.study.definition import Defined, Definition
from tune.study.migrations import CURRENT_BASIS, up_to_date
from tune.study.runs import BASE, Choice, Conclusion, Kind, Run, State
from tune.study.store import DATABASE, Records, read_records, write_records

STUDIES = Path("mlruns") / "studies"
# The rows of the DataFrames that were searched or retrained on.
KEPT_DATA = Path("mlruns") / "data"
REPORT = "report.html"
_RUN = "run:"


@dataclass(frozen=True)
class Header:
    """Facts about the study as a whole."""

    id: str
    created: float
    versions: dict[str, str]
    # The working folder. Paths inside it follow when it is moved or copied.
    home: str
    # What marks its runs in an MLflow store outside the working folder.
    shared_id: str
    # Its running time, over all of its starts.
    seconds: float = 0.0
    # The request under which no more trials are started, and why.
    closed: tuple[str, str] | None = None
    # Milliseconds per text, by a digest of the network's shape.
    latencies: dict[str, float] = field(default_factory=dict)
    # Every trial failed, so the next search of this name starts afresh.
    gave_up: bool = False


_runs, _anything = TypeAdapter(Run), TypeAdapter[Any](Any)


def _stored(record: Any) -> Any:
    """A run is stored without base, which the definition holds."""
    return _anything.dump_python(
        {f.name: getattr(record, f.name) for f in fields(record) if f.type is not RunConfig}, mode="json"
    )


def study_names() -> list[str]:
    """The most recently changed comes last."""
    databases = sorted(STUDIES.glob(f"[!.]*/{DATABASE}"), key=lambda path: path.stat().st_mtime)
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
    with held:
        yield


class Study(Defined):
    """Reading one changes nothing on disk. To write, hold its lock and use `open_for`."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, (STUDIES / name).resolve()
        if not (self.folder / DATABASE).is_file():
            names = study_names()
            known = f"Studies here: {listing(names)}." if names else "Run this in the folder where the search ran."
            raise InputError(f"There is no study {name} in {STUDIES}.{suggestion(name, names)} {known}")
        self._on_disk = read_records(self.folder)
        try:
            self._load(up_to_date(self._on_disk, f"The study {name}"))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.folder / DATABASE} is damaged ({first_line(error)}). Restore a copy.") from None

    def _load(self, records: Records) -> None:
        self.header = TypeAdapter(Header).validate_python(records["header"])
        self.definition = TypeAdapter(Definition).validate_python(records["definition"])
        stored = (value for key, value in records.items() if key.startswith(_RUN))
        self.runs = {run["name"]: _runs.validate_python({**run, "base": self.space.base}) for run in stored}
        self._choice: Choice | None = TypeAdapter(Choice | None).validate_python(records.get("choice"))
        self._conclusion: Conclusion | None = TypeAdapter(Conclusion | None).validate_python(records.get("conclusion"))
        if self._choice and self._conclusion and self._choice.basis == CURRENT_BASIS:
            self._choice = replace(self._choice, basis=self.basis())
            self._conclusion = replace(self._conclusion, choice=self._choice)

    def _records(self) -> Records:
        parts = {"header": self.header, "definition": self.definition}
        parts.update({"choice": self._choice, "conclusion": self._conclusion})
        parts.update({_RUN + name: run for name, run in self.runs.items()})
        return {"format_version": FORMAT_VERSION, **{key: _stored(part) for key, part in parts.items() if part}}

    @classmethod
    def find(cls, name: str) -> "Study | None":
        """The study that a search of this name continues, or None if it starts one."""
        folder = STUDIES / name
        if (folder / DATABASE).is_file():
            study = cls(name)
            return None if study.header.gave_up else study
        if folder.exists() and (not folder.is_dir() or any(PARTIAL_SUFFIX not in p.name for p in folder.iterdir())):
            raise InputError(f"{folder} holds something other than a study. Choose another --name.")
        return None

    @classmethod
    def check_continues(cls, name: str, definition: Definition) -> "Study | None":
        study = cls.find(name)
        if study and (changed := differences(study.definition, definition)):
            raise InputError(
                f"The study {name} began with other settings: {'; '.join(changed)}. Nothing was changed. "
                "Start a new study with --name NAME, or undo the change to continue this one."
            )
        return study

    @classmethod
    def open_for(cls, name: str, definition: Definition) -> "Study":
        """Continue or start a study. Starting replaces the record alone, and no other file of the folder."""
        if study := cls.check_continues(name, definition):
            records = {**study._records(), "definition": _stored(definition)}
            if records != study._on_disk:
                write_records(study.folder / DATABASE, records)
            return cls(name)
        versions = {package: version(package) for package in ("torch", "transformers", "ray", "optuna", "mlflow")}
        identity = uuid.uuid4().hex
        header = Header(identity, time.time(), {"clstune": __version__, **versions}, str(Path.cwd()), identity)
        with replacing(STUDIES / name / DATABASE) as draft:
            records = {"header": _stored(header), "definition": _stored(definition)}
            write_records(draft, {"format_version": FORMAT_VERSION, **records})
        return cls(name)

    def _write(self, key: str, record: Any) -> None:
        write_records(self.folder / DATABASE, {key: _stored(record)})

    def update(self, **changes: Any) -> None:
        """Change some of the header's fields."""
        self._write("header", header := replace(self.header, **changes))
        self.header = header

    def put(self, run: Run) -> Run:
        self._write(_RUN + run.name, run)
        self.runs[run.name] = run
        return run

    def forget(self, run: Run) -> None:
        write_records(self.folder / DATABASE, {}, [_RUN + run.name])
        del self.runs[run.name]

    def choose(self, choice: Choice) -> None:
        self._write("choice", choice)
        self._choice = choice

    def conclude(self, conclusion: Conclusion) -> None:
        write_records(self.folder / DATABASE, {"choice": _stored(conclusion.choice), "conclusion": _stored(conclusion)})
        self._choice, self._conclusion = conclusion.choice, conclusion

    def of_kind(self, *kinds: Kind) -> list[Run]:
        return [run for run in self.runs.values() if run.kind in kinds]

    @property
    def trials(self) -> list[Run]:
        """In the order of their numbers."""
        return self.of_kind(Kind.TRIAL)

    @property
    def base(self) -> Run | None:
        return self.runs.get(BASE)

    def finished(self) -> list[Run]:
        """The trials that have ended."""
        return [trial for trial in self.trials if trial.outcome]

    def unfinished(self) -> list[Run]:
        return [run for run in self.runs.values() if not run.outcome]

    def traceback_path(self, run: Run) -> Path:
        """Kept here alone, since a traceback can quote the data."""
        return self.folder / "failures" / f"{run.file_stem}.txt"

    def may_win(self, run: Run) -> bool:
        limit = self.settings.latency_limit
        return run.state is State.COMPLETE and (limit is None or (run.latency_ms or 0) <= limit)

    def ranked(self, *kinds: Kind) -> list[Run]:
        """The runs that may win, best first. Of equals, the earlier. By default those that have a dev score."""
        runs = self.of_kind(*(kinds or (Kind.TRIAL, Kind.FROZEN)))
        return sorted(filter(self.may_win, runs), key=lambda run: run.merit, reverse=True)

    def basis(self) -> str:
        """Changes whenever the choice or the delivery might."""
        settings, candidates = self.settings, self.of_kind(Kind.SCREEN, Kind.FROZEN, Kind.TRIAL)
        confirm = settings.confirm and [settings.confirm.top, settings.confirm.seed_count]
        states = sorted((run.name, run.state) for run in candidates)
        return digest([states, confirm, settings.folds, settings.refit, settings.time_budget])

    def choice(self) -> Choice | None:
        return self._choice if self._choice and self._choice.basis == self.basis() else None

    def conclusion(self) -> Conclusion | None:
        """None while the study is unfinished."""
        return self._conclusion if self._conclusion and self._conclusion.choice == self.choice() else None

    def leader(self) -> Run | None:
        """The best candidate by its own score. A screen has no dev score, but is the better bet beside base alone."""
        ranked, screens = self.ranked(), self.ranked(Kind.SCREEN)
        candidates = screens if screens and all(run.is_base for run in ranked) else ranked
        cut = [run for run in self.trials if run.state is State.CUT and run.best]
        return candidates[0] if candidates else max(cut, key=lambda run: run.merit, default=None)

    def last_conclusion(self) -> Conclusion | None:
        """The last conclusion holds until there is a new one, unless its winner was cut short and runs again."""
        winner = self._conclusion and self.runs.get(self._conclusion.choice.winner)
        return self._conclusion if winner and (winner.state is State.COMPLETE or self.conclusion()) else None

    def winner(self) -> Run | None:
        """The one definition of the winner: the last conclusion's or, before there is one, the leader."""
        return self.runs[last.choice.winner] if (last := self.last_conclusion()) else self.leader()

    def delivered(self) -> Run | None:
        """The run whose weights stand for the winner."""
        return self.runs.get(last.delivered) if (last := self.last_conclusion()) else self.leader()
