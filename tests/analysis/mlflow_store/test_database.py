import contextlib
import shutil
import sqlite3

import pytest

from analysis import tracked
from analysis.mlflow_store.database import find_schema_error, relocate_artifacts
from analysis.mlflow_store.location import make_sqlite_uri
from tests.support.mlflow_databases import write_old_database


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_database_of_installed_mlflow_is_accepted(store):
    assert find_schema_error(store.uri, "URI") is None


def test_load_and_relocation_leave_old_database_unchanged(tmp_path):
    content = write_old_database(database := tmp_path / "100% old.db")
    relocate_artifacts(database)
    for uri in (make_sqlite_uri(database), f"{make_sqlite_uri(database)}?timeout=1"):
        with pytest.raises(ValueError, match=r"tracking_uri.*mlflow db upgrade"):
            tracked.load(tracking_uri=uri)
    assert read_files(tmp_path) == {database.name: content}


def test_newer_and_foreign_databases_are_rejected(tmp_path):
    write_old_database(tmp_path / "new.db", revision="ffffffffffff")
    assert "newer than MLflow" in find_schema_error(make_sqlite_uri(tmp_path / "new.db"), "URI")
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("create table studies (name text)")
    assert "not an MLflow database" in find_schema_error(
        make_sqlite_uri(tmp_path / "other.db"), "URI"
    )


@pytest.mark.parametrize("is_old", [True, False])
def test_database_with_hot_journal_is_checked_without_rollback(store, tmp_path, is_old):
    database = tmp_path / "old.db" if is_old else store.database
    if is_old:
        write_old_database(database)
    (snapshot := tmp_path / "snapshot").mkdir()
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute("pragma cache_size = 1")  # so that the transaction reaches the file
        connection.execute("update alembic_version set version_num = zeroblob(500000)")
        for path in database.parent.glob(f"{database.name}*"):
            shutil.copy(path, snapshot)
    files = read_files(snapshot)
    error = find_schema_error(make_sqlite_uri(snapshot / database.name), "URI")
    assert "older MLflow" in error if is_old else error is None
    assert len(files) == 2
    assert read_files(snapshot) == files
