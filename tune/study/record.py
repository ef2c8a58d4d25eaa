"""The study: the typed record of what was asked and what happened. Everything else is derived from it."""

import math
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from cls_core import __version__
from cls_core.config.migrations import FORMAT_VERSION
from cls_core.config.schema import RunConfig
from cls_core.runtime.errors import InputError, first_line, listing, suggestion
from cls_core.runtime.files import PARTIAL_SUFFIX, replacing
from tune.study.compatibility import asks_for_more, differences
from tune.study.definition import Defined, Definition, basis_of
from tune.study.migrations import up_to_date
from tune.study.runs import BASE, Checkpoint, Choice, Conclusion, Run, State
from tune.study.store import DATABASE, Records, read_records, write_records

STUDIES = Path("mlruns") / "studies"
# The rows of the DataFrames that were searched or retrained on.
KEPT_DATA = Path("mlruns") / "data"
REPORT = "report.html"
# The same without the sections that quote the data.
SHARED_REPORT = "report_without_examples.html"
_RUN = "run:"
# Whoever only asks whether a study is running holds its lock for far less than this.
_SECONDS_FOR_A_LOOK = 0.2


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
    # Why no more trials are started, until more are asked for.
    closed: str | None = None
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
        held = FileLock(STUDIES / f".{name}.lock").acquire(timeout=_SECONDS_FOR_A_LOOK)
    except Timeout:
        raise InputError(
            f"Another search is running the study {name}. Wait for it, or choose another --name."
        ) from None
    with held:
        yield


def is_running(name: str) -> bool:
    """Whether a command holds the study's lock."""
    if not (path := STUDIES / f".{name}.lock").exists():
        return False
    try:
        FileLock(path).acquire(timeout=0).lock.release()
    except OSError as error:  # a folder that cannot be written has no driver either
        return isinstance(error, Timeout)
    return False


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
            self._load(up_to_date(self._on_disk, self.folder))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.folder / DATABASE} is damaged ({first_line(error)}). Restore a copy.") from None

    def _load(self, records: Records) -> None:
        self.header = TypeAdapter(Header).validate_python(records["header"])
        self.definition = TypeAdapter(Definition).validate_python(records["definition"])
        stored = (value for key, value in records.items() if key.startswith(_RUN))
        self.runs = {run["name"]: _runs.validate_python({**run, "base": self.space.base}) for run in stored}
        self._choice: Choice | None = TypeAdapter(Choice | None).validate_python(records.get("choice"))
        self._conclusion: Conclusion | None = TypeAdapter(Conclusion | None).validate_python(records.get("conclusion"))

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
            study._reopen(definition)
            if (records := study._records()) != study._on_disk:
                write_records(study.folder / DATABASE, records, study._on_disk.keys() - records.keys())
            return cls(name)
        versions = {package: version(package) for package in ("torch", "transformers", "ray", "optuna", "mlflow")}
        identity = uuid.uuid4().hex
        header = Header(identity, time.time(), {"clstune": __version__, **versions}, str(Path.cwd()), identity)
        with replacing(STUDIES / name / DATABASE) as draft:
            records = {"header": _stored(header), "definition": _stored(definition)}
            write_records(draft, {"format_version": FORMAT_VERSION, **records})
        return cls(name)

    def _reopen(self, definition: Definition) -> None:
        """Unfinished trials keep their place, and go on. Other runs are forgotten, and their stages ask anew."""
        has_time = self.header.seconds < (definition.settings.time_budget or math.inf)
        is_extended, self.definition = has_time and asks_for_more(self.definition, definition), definition
        self.header = replace(self.header, closed=None) if is_extended else self.header
        for run in list(self.runs.values()):
            is_retried = run.state is State.FAILED and run.policy.is_retried and has_time
            is_outgrown = is_extended and (run.state is State.CUT or run.policy.is_continued)
            if run.outcome and not is_retried and not is_outgrown:
                continue
            self._conclusion = self._conclusion and replace(self._conclusion, is_current=False)
            if run.number is None:
                del self.runs[run.name]
            elif run.outcome:
                saved_at = run.outcome.saved_at
                state = Checkpoint(run.name, saved_at) if saved_at else run.continues
                self.runs[run.name] = replace(run, outcome=None, continues=state)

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
        """Its stage will then ask for it anew."""
        write_records(self.folder / DATABASE, {}, [_RUN + run.name])
        del self.runs[run.name]

    def choose(self, choice: Choice) -> None:
        self._write("choice", choice)
        self._choice = choice

    def conclude(self, conclusion: Conclusion) -> None:
        self._write("conclusion", conclusion)
        self._conclusion = conclusion

    @property
    def trials(self) -> list[Run]:
        """In the order of their numbers."""
        return [run for run in self.runs.values() if run.number is not None]

    @property
    def screens(self) -> list[Run]:
        return [run for run in self.runs.values() if run.is_screen]

    @property
    def candidates(self) -> list[Run]:
        """The runs that compete by their dev scores: the trials and the frozen model."""
        return [run for run in self.runs.values() if run.policy.may_win]

    def of_kind(self, kind: str) -> list[Run]:
        return [run for run in self.runs.values() if run.kind == kind]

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

    def is_eligible(self, run: Run) -> bool:
        """Whether it is complete, and within any latency limit."""
        limit = self.settings.latency_limit
        return run.state is State.COMPLETE and (limit is None or (run.latency_ms or 0) <= limit)

    def ranked(self, runs: Iterable[Run] | None = None) -> list[Run]:
        """The eligible runs, by default of the candidates, best first. Of equals, the earlier."""
        eligible = filter(self.is_eligible, self.candidates if runs is None else runs)
        return sorted(eligible, key=lambda run: run.merit, reverse=True)

    def basis(self) -> str:
        return basis_of(self.settings, {run.name: run.state for run in (*self.screens, *self.candidates)})

    def choice(self) -> Choice | None:
        return self._choice if self._choice and self._choice.basis == self.basis() else None

    def conclusion(self) -> Conclusion | None:
        """None while the study is unfinished."""
        last = self._conclusion
        return last if last and last.is_current and last.choice == self.choice() else None

    def last_conclusion(self) -> Conclusion | None:
        """It holds until there is a new one, unless its model was cut short and is being trained on."""
        delivered = self._conclusion and self.runs.get(self._conclusion.delivered)
        return self._conclusion if delivered and delivered.outcome else None
