"""The MLflow store in the working folder: making it, and keeping it true when that folder is moved or copied."""

import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from filelock import FileLock

from cls_core.runtime.files import replacing
from cls_core.runtime.patching import environment

_FILE, _ARTIFACTS, _SQLITE = "mlflow.db", "mlruns", "sqlite:///"
# The columns in which MLflow records where artifacts lie, as absolute paths.
_LOCATIONS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{Path(_FILE).resolve()}"


def registry_uri() -> str:
    """On Databricks, Unity Catalog has taken the place of the workspace's own registry."""
    return os.environ.get("MLFLOW_REGISTRY_URI") or re.sub(r"^databricks(?=$|://)", "databricks-uc", tracking_uri())


def own_store() -> Path | None:
    """The working folder's store, if it is the one in use."""
    uri, path = tracking_uri(), Path(_FILE).resolve()
    return path if uri.startswith(_SQLITE) and Path(uri.removeprefix(_SQLITE)).resolve() == path else None


def local_folder(location: str) -> Path | None:
    """Where an artifact location lies on this machine, if it does."""
    parts = urlparse(location)
    return None if parts.scheme not in ("", "file") else Path(url2pathname(parts.path) if parts.scheme else location)


def own_folder(location: str) -> Path | None:
    """Where an artifact location lies, if that is inside the working folder."""
    return folder if (folder := local_folder(location)) and folder.is_relative_to(Path.cwd()) else None


def _follow(path: Path) -> None:
    """Point the store at this folder's artifacts. A copy would otherwise write into, and delete from, its original."""
    with closing(sqlite3.connect(path)) as database, database:
        # MLflow makes experiment 0 with the store, so its location tells where that was.
        (first,) = database.execute("SELECT artifact_location FROM experiments WHERE experiment_id = 0").fetchone()
        here = path.parent / _ARTIFACTS
        old, new = first.removesuffix("0"), (here.as_uri() if first.startswith("file:") else str(here)) + first[-2]
        if old != new and old[:-1].endswith(_ARTIFACTS):
            for table, column in _LOCATIONS.items():
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": new},
                )


def follow_folder() -> None:
    """For a command that only reads, and so must work where nothing can be written."""
    if (path := own_store()) and path.exists():
        with suppress(sqlite3.Error):
            _follow(path)


def prepare_own_store(path: Path) -> None:
    """MLflow's first-time set-up is neither locked nor atomic, and half of it cannot be resumed."""
    from mlflow import MlflowClient

    (path.parent / _ARTIFACTS).mkdir(exist_ok=True)
    with FileLock(path.parent / _ARTIFACTS / ".setup.lock"):
        if not path.exists():
            # Without a pool no connection stays open, and Windows renames only a closed file.
            with replacing(path) as draft, environment({"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}):
                MlflowClient(f"{_SQLITE}{draft}").search_experiments(max_results=1)
        _follow(path)
