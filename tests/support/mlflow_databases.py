"""Writes MLflow databases for tests, and reads the whole content of a store as text."""

import contextlib
import sqlite3

OLD_REVISION = "0584bdc529eb"  # one of MLflow 2


def write_old_database(path, revision=OLD_REVISION):
    """Write a database that lacks tables of the installed MLflow, and return its content."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"""
            create table alembic_version (version_num text);
            insert into alembic_version values ('{revision}');
            create table experiments (experiment_id integer, name text, artifact_location text);
            insert into experiments values (0, 'Default', '/old/mlartifacts/medsweep/id');
            create table experiment_tags (key text, value text, experiment_id integer);
            insert into experiment_tags values ('medsweep.sweep', 'id', 0);
            create table runs (run_uuid text, experiment_id integer, artifact_uri text);
        """)
    return path.read_bytes()


def read_store_text(database, artifact_directory):
    """Return every row of the database, and the name and content of every artifact."""
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection:
        parts = [line for line in connection.iterdump() if line.startswith("INSERT")]
    for path in artifact_directory.rglob("*"):
        parts.append(str(path.relative_to(artifact_directory)))
        if path.is_file():
            parts.append(path.read_text(errors="replace"))
    return "\n".join(parts)
