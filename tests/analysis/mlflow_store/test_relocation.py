from mlflow import MlflowClient

from analysis.mlflow_store.database import relocate_artifacts
from analysis.mlflow_store.location import get_artifact_root, make_sqlite_uri


def test_relocate_artifacts_redirects_reads_and_writes(store, tmp_path):
    sweep = store.add_sweep("s")
    run = store.add_trial(sweep, 0, {}, files={"patients.csv": "patient\na"})
    foreign_location = (get_artifact_root(store.database) / "foreign").as_uri()
    foreign = store.client.create_experiment("not a sweep", foreign_location)
    database = store.database.parent.rename(tmp_path / "moved 100%") / "mlflow.db"
    client = MlflowClient(make_sqlite_uri(database))
    assert client.list_artifacts(run) == []

    relocate_artifacts(database)

    assert [artifact.path for artifact in client.list_artifacts(run)] == ["patients.csv"]
    new_run = client.create_run(sweep).info.run_id
    client.log_text(new_run, "text", "new.txt")
    assert (
        get_artifact_root(database) / "id-s" / new_run / "artifacts/new.txt"
    ).read_text() == "text"
    assert not store.database.parent.exists()
    assert client.get_experiment(foreign).artifact_location == foreign_location


def test_relocate_artifacts_skips_unmoved_or_missing_store(store, tmp_path):
    store.add_trial(store.add_sweep("s"), 0, {})
    before = store.database.read_bytes()
    relocate_artifacts(store.database)
    relocate_artifacts(tmp_path / "missing.db")
    assert store.database.read_bytes() == before
    assert not (tmp_path / "missing.db").exists()
