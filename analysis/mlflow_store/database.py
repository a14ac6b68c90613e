"""Checks the schema revision of an MLflow database, and relocates its artifacts.

MLflow migrates an older database in place as soon as a client opens it, after which the MLflow that
created it cannot open it. Call `find_schema_error` before a URI is passed to MLflow. Only
`relocate_artifacts` writes to the database, and nothing here imports MLflow.
"""

import contextlib
import re
import shutil
import sqlite3
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from analysis.mlflow_store.location import (
    get_database_file,
    make_sqlite_uri,
    resolve_artifact_directory,
)
from analysis.mlflow_store.schema import SWEEP_TAG

_SERVER_DIALECTS = ("postgresql", "mysql", "mssql")

_LOCK_TIMEOUT_SECONDS = 2
_CONNECT_TIMEOUT_SECONDS = 10
_REVISION_TABLE = "alembic_version"
_REVISION_QUERY = f"SELECT version_num FROM {_REVISION_TABLE}"


@dataclass(frozen=True)
class _Schema:
    tables: set[str]
    revisions: set[str]  # empty in a database of MLflow before 1.0


def find_schema_error(uri: str, display_uri: str, option: str = "--tracking-uri") -> str | None:
    """Return why the installed MLflow must not open the database at `uri`, or None.

    The result is None for a tracking server, and for a database that is missing, has no tables or
    cannot be read. The message shows `display_uri`, and names `option` as the way to replace it.
    """
    schema = _read_schema(uri)
    if schema is None or not schema.tables:
        return None
    latest, superseded = _read_migration_revisions()
    if schema.revisions == latest:
        return None
    alternative = f"another {option}, such as sqlite:///medsweep.db"
    if not schema.tables >= {"experiments", "runs"}:
        return f"{display_uri} is not an MLflow database, and was not modified. Pass {alternative}."
    revision = ", ".join(sorted(schema.revisions)) or "none"
    version = distribution("mlflow").version
    if not schema.revisions <= superseded:
        return (
            f"{display_uri} has schema revision {revision}, which is newer than MLflow {version}, "
            f"and was not modified. `mlflow db upgrade` cannot revert it. Pass {alternative}."
        )
    return (
        f"{display_uri} has the schema of an older MLflow (revision {revision}), and was not "
        f"modified. Pass {alternative}. Or back it up and run `mlflow db upgrade {display_uri}` "
        f"with MLflow {version}, after which the older MLflow cannot open it."
    )


def is_uninitialized(database: Path) -> bool:
    """Return whether an SQLite file is missing or has no tables."""
    if not database.exists():
        return True
    schema = _read_sqlite_schema(database)
    return schema is not None and not schema.tables


def is_database_server(uri: str) -> bool:
    return _get_dialect(uri) in _SERVER_DIALECTS


def _get_dialect(uri: str) -> str:
    return uri.partition(":")[0].partition("+")[0]


def _read_schema(uri: str) -> _Schema | None:
    if is_database_server(uri):
        return _read_server_schema(uri)
    database = get_database_file(re.sub(r"^sqlite\+\w+:", "sqlite:", uri).partition("?")[0])
    return _read_sqlite_schema(database) if database and database.is_file() else None


def _read_sqlite_schema(database: Path) -> _Schema | None:
    database = database.resolve()
    with contextlib.suppress(sqlite3.DatabaseError):
        try:
            return _query_sqlite_schema(database, "mode=ro")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
                return _query_sqlite_schema(database, "immutable=1")  # ignores a writer's lock
        # A killed writer left a hot journal. Rolling that back is a write, so it runs on a copy.
        with tempfile.TemporaryDirectory() as directory:
            for name in (f"{database.name}-journal", database.name):
                with contextlib.suppress(FileNotFoundError):  # another process rolled it back
                    shutil.copyfile(database.with_name(name), Path(directory, name))
            return _query_sqlite_schema(Path(directory, database.name), "mode=rw")
    return None


def _query_sqlite_schema(database: Path, parameters: str) -> _Schema:
    uri = f"{database.as_uri()}?{parameters}"
    with contextlib.closing(
        sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_SECONDS, uri=True)
    ) as connection:
        rows = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        tables = {name for (name,) in rows}
        revisions = connection.execute(_REVISION_QUERY) if _REVISION_TABLE in tables else ()
        return _Schema(tables, {revision for (revision,) in revisions})


def _read_server_schema(uri: str) -> _Schema | None:
    from sqlalchemy import NullPool, create_engine, inspect, text
    from sqlalchemy.exc import DBAPIError

    options = {}
    if _get_dialect(uri) != "mssql" and "+pg8000:" not in uri:  # those lack the parameter
        options["connect_timeout"] = _CONNECT_TIMEOUT_SECONDS
    engine = create_engine(uri, poolclass=NullPool, connect_args=options)
    with contextlib.suppress(DBAPIError), engine.connect() as connection:
        tables = set(inspect(connection).get_table_names())
        if _REVISION_TABLE in tables:
            return _Schema(tables, set(connection.scalars(text(_REVISION_QUERY))))
        # MLflow's tables may share a database with those of other applications.
        return _Schema(tables & {"experiments", "runs"}, set())
    return None


@cache
def _read_migration_revisions() -> tuple[set[str], set[str]]:
    """Return the latest and the superseded revisions of the installed MLflow's migrations.

    The scripts are read as text, because importing MLflow and Alembic takes seconds.
    """
    directory = distribution("mlflow").locate_file("mlflow/store/db_migrations/versions")
    revisions, superseded = set(), set()
    for script in Path(str(directory)).glob("*.py"):
        source = script.read_text(encoding="utf-8")
        for prefix, value in re.findall(r"(?m)^(down_)?revision\b[^=]*=(.*)", source):
            revisions.update(revision_ids := re.findall(r"""["'](\w+)["']""", value))
            if prefix:
                superseded.update(revision_ids)
    return revisions - superseded, superseded


_LOCATION_COLUMNS = (  # (table, primary key, column that holds the artifact location)
    ("experiments", "experiment_id", "artifact_location"),
    ("runs", "run_uuid", "artifact_uri"),
)
_SWEEP_FILTER = "experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = ?)"
_WRITE_LOCK_TIMEOUT_SECONDS = 20  # the same as MLflow's


def relocate_artifacts(database: Path) -> None:
    """Point medsweep's experiments and runs to the artifact directory next to `database`.

    MLflow records absolute artifact locations, which are wrong once the project has been moved or
    copied, and has no API to change them. This function therefore updates MLflow's `experiments`
    and `runs` tables directly with SQL.

    Other experiments are not modified. Nothing is written if the locations are already correct, or
    if `database` does not exist yet or has the schema of another MLflow version.
    """
    if is_uninitialized(database) or find_schema_error(make_sqlite_uri(database), str(database)):
        return
    database = database.resolve()
    with (
        contextlib.closing(
            sqlite3.connect(database, timeout=_WRITE_LOCK_TIMEOUT_SECONDS)
        ) as connection,
        connection,
    ):
        for table, key, column in _LOCATION_COLUMNS:
            query = f"SELECT {key}, {column} FROM {table} WHERE {_SWEEP_FILTER}"
            for row_id, location in connection.execute(query, [SWEEP_TAG]).fetchall():
                directory = resolve_artifact_directory(database, location)
                if directory and directory.as_uri() != location:
                    update = f"UPDATE {table} SET {column} = ? WHERE {key} = ?"
                    connection.execute(update, [directory.as_uri(), row_id])
