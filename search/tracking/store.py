"""Opens an MLflow store, and creates a local one safely.

`python -m search.tracking.store FILE` creates a database on behalf of a worker.
"""

import contextlib
import os
import sqlite3
import sys
import tempfile
from pathlib import Path

import mlflow
from filelock import FileLock
from mlflow import MlflowClient

from analysis.mlflow_store.database import is_uninitialized, relocate_artifacts
from analysis.mlflow_store.location import get_artifact_root, get_database_file, make_sqlite_uri
from search.sweep.directory import ignore_in_git
from search.tracking.uri import is_tracking_server, require_current_schema
from trainables.data.cache import get_cache_subdirectory
from trainables.files import restrict_permissions, write_atomically


def open_client(uri: str) -> MlflowClient:
    """Return a client for `uri`, after creating or relocating the store if it is a local file."""
    # A retry inside MLflow could create a run twice. Our retries first query the existing runs.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    require_current_schema(uri)
    database = get_database_file(uri)
    if database is None:
        return MlflowClient(uri)
    artifacts = _create_ignored_directory(get_artifact_root(database))
    # MLflow would migrate a new database in place, with no lock and in many steps.
    with FileLock(artifacts / f"{database.name}.lock"), contextlib.chdir(database.parent):
        if is_uninitialized(database):
            write_atomically(database, _build_empty_database(database.parent))
        else:
            relocate_artifacts(database)
        return MlflowClient(uri)


def resolve_artifact_location(uri: str, sweep_directory: Path, sweep_id: str) -> str | None:
    """Return where a sweep's artifacts go. MLflow's default is ./mlruns, wherever the store is."""
    if is_tracking_server(uri):
        return None  # the server decides
    database = get_database_file(uri)
    if database:
        return (get_artifact_root(database) / sweep_id).as_uri()
    return _create_ignored_directory(sweep_directory / "mlartifacts").as_uri()


def _create_ignored_directory(directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    ignore_in_git(directory)
    return directory


def _build_empty_database(directory: Path) -> bytes:
    """Return the bytes of an empty store whose default experiment has artifacts in `directory`."""
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(_load_template())
        location = str(directory / "mlruns" / "0")
        connection.execute("update experiments set artifact_location = ?", [location])
        connection.commit()
        return connection.serialize()


def _load_template() -> bytes:
    """Return the bytes of an empty store. They are cached, since creating one takes seconds."""
    try:
        cached = get_cache_subdirectory("mlflow") / f"empty-{mlflow.__version__}.db"
        if not cached.exists():
            write_atomically(cached, _create_template())
        return cached.read_bytes()
    except OSError:
        return _create_template()


def _create_template() -> bytes:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        database = Path(scratch, "mlflow.db")
        MlflowClient(make_sqlite_uri(database)).search_experiments()
        return database.read_bytes()


if __name__ == "__main__":
    with restrict_permissions():
        open_client(make_sqlite_uri(sys.argv[1]))
