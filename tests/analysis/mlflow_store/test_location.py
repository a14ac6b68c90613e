from pathlib import Path

from analysis.mlflow_store.location import (
    get_artifact_root,
    get_database_file,
    make_sqlite_uri,
    resolve_artifact_directory,
)


def test_database_and_artifact_paths_derive_from_uri():
    database = Path("/a b/100%?@/mlflow.db")
    assert get_database_file(make_sqlite_uri(database)) == database
    assert get_database_file("http://localhost:5000") is None
    assert get_artifact_root(database) == Path("/a b/100%?@/mlartifacts/medsweep")
    assert resolve_artifact_directory(database, "s3://bucket/mlartifacts/medsweep/id") is None
