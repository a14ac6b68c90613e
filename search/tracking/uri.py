"""Chooses the MLflow store of a launch, and rejects one that cannot work."""

import os
from pathlib import Path

from analysis.mlflow_store.database import find_schema_error, is_database_server
from analysis.mlflow_store.location import get_database_file, make_sqlite_uri
from search.errors import UsageError
from search.model_logging import TRACKING_VARIABLE, get_user_variables
from search.redaction import redact_uri
from trainables.files import expand_path

_SERVER_SCHEMES = ("http", "https")


def choose_uri(flag: str | None, stored_uri: str | None) -> str:
    """Return the first of `flag`, the sweep's `stored_uri`, MLFLOW_TRACKING_URI and ./mlflow.db.

    Raises UsageError if that store is unusable.
    """
    environment_uri = get_user_variables().get(TRACKING_VARIABLE)
    stored_file = get_database_file(stored_uri) if stored_uri else None
    if stored_file and not stored_file.parent.is_dir():
        stored_uri = None  # its directory no longer exists
    if environment_uri and stored_uri == redact_uri(environment_uri):
        stored_uri = environment_uri  # the same store, with its credentials
    uri = flag or stored_uri or environment_uri or "mlflow.db"
    if is_tracking_server(uri):
        return uri
    if is_database_server(uri):
        _require_driver(uri)
    else:
        uri = make_sqlite_uri(_resolve_writable_file(uri))
    require_current_schema(uri)
    return uri


def require_current_schema(uri: str) -> None:
    """Raise UsageError for a database that MLflow would migrate in place, or cannot open."""
    if error := find_schema_error(uri, redact_uri(uri)):
        raise UsageError(error)


def is_tracking_server(uri: str) -> bool:
    return uri.partition(":")[0] in _SERVER_SCHEMES


def _require_driver(uri: str) -> None:
    from sqlalchemy import create_engine
    from sqlalchemy.exc import ArgumentError

    try:
        create_engine(uri)  # it imports the driver, and does not connect
    except ImportError as error:
        raise UsageError(
            f"The tracking URI {redact_uri(uri)} needs the Python package {error.name}. Install it."
        ) from None
    except (ArgumentError, ValueError):
        raise UsageError(f"The tracking URI {redact_uri(uri)} is not a database URL.") from None


def _resolve_writable_file(uri: str) -> Path:
    file = get_database_file(uri)
    if file is None and uri.endswith(".db") and "://" not in uri:
        file = Path(uri)
    if file is None:
        raise UsageError(
            f"The tracking URI {redact_uri(uri)} is neither a server nor a database that medsweep "
            "can use. Set --tracking-uri to one like sqlite:///mlflow.db or http://localhost:5000."
        )
    file = expand_path(file).resolve()
    existing_parent = next(parent for parent in file.parents if parent.exists())
    if file.is_dir() or not existing_parent.is_dir() or not os.access(existing_parent, os.W_OK):
        raise UsageError(f"Cannot write the MLflow store {file}. Choose another --tracking-uri.")
    return file
