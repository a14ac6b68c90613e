"""The locations of an SQLite store and its artifacts. This module does not import MLflow."""

from pathlib import Path
from urllib.parse import unquote

_SQLITE = "sqlite:///"
_ARTIFACTS = "mlartifacts/medsweep"


def make_sqlite_uri(file: object) -> str:
    """Return the tracking URI of a database file."""
    return _SQLITE + "".join(f"%{ord(c):X}" if c in "%?@" else c for c in str(file))


def get_database_file(uri: str) -> Path | None:
    """Return the file of an SQLite tracking URI, or None for any other kind of store."""
    return Path(unquote(uri.removeprefix(_SQLITE))) if uri.startswith(_SQLITE) else None


def get_artifact_root(database: Path) -> Path:
    """Return the directory next to `database` that has an artifact directory for each sweep."""
    return database.parent / _ARTIFACTS


def resolve_artifact_directory(database: Path, location: str) -> Path | None:
    """Return the current directory of the recorded artifact `location`, next to `database`.

    The result is correct even if the database has been moved. Returns None if `location` is not
    local, or not inside an artifact root (see `get_artifact_root`).
    """
    _, separator, relative_path = location.rpartition(f"/{_ARTIFACTS}/")
    if not separator or not location.startswith(("file:", "/")):
        return None
    return get_artifact_root(database) / unquote(relative_path)
