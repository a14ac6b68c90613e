"""Selects the store of a model that calls MLflow itself. Nothing here imports MLflow.

A model's own logging may contain patient data, so it never follows the user's MLFLOW_TRACKING_URI.
It must not use MLflow's default either: that migrates an older ./mlflow.db in place, and concurrent
trials fail in the race to create a new one.
"""

import contextlib
import importlib.abc
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trainables.files import get_cache_directory

TRACKING_VARIABLE = "MLFLOW_TRACKING_URI"
# These refer to the user's store, and are invalid or unsafe with any other.
_STORE_VARIABLES = (
    TRACKING_VARIABLE,
    "MLFLOW_REGISTRY_URI",
    "MLFLOW_EXPERIMENT_ID",
    "MLFLOW_RUN_ID",
)

_saved_variables: list[dict[str, str]] = []  # per active `discard_model_logs`, outermost first


@dataclass(frozen=True)
class LoggingStore(importlib.abc.MetaPathFinder):
    """The store that a worker's model logs to."""

    uri: str | None  # None selects a database in the cache of the worker's node
    database: Path | None  # if `uri` is an SQLite file
    variables: Mapping[str, str]  # further environment variables for MLflow

    def use(self) -> None:
        """Select this store for the process, and create its database once MLflow is imported."""
        store = self if self.uri else _get_cache_store("model_logs.db")
        _set_store_variables({**self.variables, TRACKING_VARIABLE: str(store.uri)})
        if "mlflow" in sys.modules:
            store.create_database()
        else:
            sys.meta_path.insert(0, store)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        """Create the database when MLflow is imported, so that other models do not pay for it."""
        if fullname == "mlflow" and os.environ.get(TRACKING_VARIABLE) == self.uri:
            self.create_database()

    def create_database(self) -> None:
        """Create a missing `database` atomically, in a process that may import MLflow."""
        if self.database and not (self.database.exists() and self.database.stat().st_size):
            subprocess.run(
                [sys.executable, "-m", "search.tracking.store", self.database],
                cwd=Path(__file__).parents[1],  # so that no user module shadows our packages
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=False,  # MLflow raises the cause once the model logs
            )


def get_user_variables() -> dict[str, str]:
    """Return the variables that select the user's MLflow store, even in `discard_model_logs`."""
    return _saved_variables[0] if _saved_variables else _get_store_variables()


def end_runs() -> None:
    """End the runs that a trial left open, or the worker's next trial would add to them."""
    mlflow = sys.modules.get("mlflow")
    with contextlib.suppress(Exception):  # a store that is down must not fail the next trial
        while mlflow and mlflow.active_run():
            mlflow.end_run()


@contextlib.contextmanager
def discard_model_logs() -> Iterator[None]:
    """Redirect to a cache database what a model logs outside a trial, as at import or testing."""
    store = _get_cache_store("discarded.db")
    _saved_variables.append(_get_store_variables())
    _set_store_variables({TRACKING_VARIABLE: str(store.uri)})
    sys.meta_path.insert(0, store)
    try:
        yield
    finally:
        end_runs()
        with contextlib.suppress(ValueError):  # a model may have replaced `sys.meta_path`
            sys.meta_path.remove(store)
        _set_store_variables(_saved_variables.pop())


def _get_cache_store(file_name: str) -> LoggingStore:
    database = get_cache_directory() / "mlflow" / file_name
    return LoggingStore(f"sqlite:///{quote(str(database))}", database, {})


def _get_store_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _STORE_VARIABLES if name in os.environ}


def _set_store_variables(variables: Mapping[str, str]) -> None:
    for name in _STORE_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(variables)
