"""A study's file: JSON records by key, in SQLite. A write is one transaction, so a kill leaves a whole state."""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from cls_core.runtime.errors import InputError, WorkFailed, first_line

DATABASE = "study.db"
Records = dict[str, Any]


def _format_1_records(database: sqlite3.Connection) -> Records:
    """Format 1 was an Optuna study, with its records in the attributes of the study and of its trials."""
    found = {
        key: json.loads(text) for key, text in database.execute("SELECT key, value_json FROM study_user_attributes")
    }
    rows = database.execute(
        "SELECT number, state, key, value_json FROM trials JOIN trial_user_attributes USING (trial_id) ORDER BY number"
    )
    trials: dict[int, Records] = {}
    for number, state, key, text in rows:
        trials.setdefault(number, {"number": number, "state": state})[key] = json.loads(text)
    return {**found, "trials": list(trials.values())}


def read_records(folder: Path) -> Records:
    """In the order in which they were first written, and in whatever format they have."""
    try:
        with closing(sqlite3.connect(folder / DATABASE)) as database:
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'records'").fetchone():
                return _format_1_records(database)
            return {
                key: json.loads(text) for key, text in database.execute("SELECT key, value FROM records ORDER BY rowid")
            }
    except (sqlite3.Error, ValueError) as error:
        raise InputError(f"{folder / DATABASE} cannot be read ({first_line(error)}). Restore a copy.") from None


def write_records(path: Path, records: Mapping[str, Any], removed: Iterable[str] = ()) -> None:
    rows = [(key, json.dumps(value)) for key, value in records.items()]
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
            database.executemany("DELETE FROM records WHERE key = ?", [(key,) for key in removed])
            database.executemany(
                "INSERT INTO records VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value", rows
            )
            database.execute("COMMIT")
    except sqlite3.Error as error:
        raise WorkFailed(
            f"Could not write to {path} ({first_line(error)}). Free disk space and run the same command again."
        ) from error
