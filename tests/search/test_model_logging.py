import os
import sys

import pytest

from analysis.mlflow_store.location import get_database_file, make_sqlite_uri
from harness.launching import query_database
from search.driver.run import _choose_logging_store
from search.model_logging import TRACKING_VARIABLE, LoggingStore, discard_model_logs
from search.options import Options
from search.sweep.directory import read_manifest
from tests.support.commands import write_model

SERVER = "http://127.0.0.1:9"
RECORDS_URI = """
        def __post_init__(self):
            record_uri()

    def __init__(self, config, context):
        super().__init__(config, context)
        record_uri()
"""
PREAMBLE = """
import os
def record_uri():
    with open("uris", "a") as file:
        print(os.environ["MLFLOW_TRACKING_URI"], file=file)
record_uri()
"""


@pytest.fixture
def ambient_server(monkeypatch):
    monkeypatch.setenv(TRACKING_VARIABLE, SERVER)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "7")


def test_no_command_exposes_ambient_server_to_model(medsweep, tmp_path, ambient_server):
    space = write_model(tmp_path, RECORDS_URI, head="[baseline]\nx = 1.0", top=PREAMBLE)
    medsweep("check", "--space", space)
    medsweep("launch", "--space", space, "--out", "s")
    medsweep("export", "s")
    assert all(map(get_database_file, (tmp_path / "uris").read_text().splitlines()))
    assert read_manifest(tmp_path / "s").tracking_uri == SERVER


@pytest.mark.parametrize("address", [None, "127.0.0.1:6379"])
@pytest.mark.parametrize("shares_patient_data", [False, True])
def test_worker_logs_to_server_only_with_flag(
    tmp_path, monkeypatch, ambient_server, address, shares_patient_data
):
    monkeypatch.setattr(LoggingStore, "create_database", lambda self: None)
    with discard_model_logs():
        _choose_logging_store(
            tmp_path, SERVER, Options(address=address, share_patient_data=shares_patient_data)
        ).use()
        uri, experiment_id = os.environ[TRACKING_VARIABLE], os.environ.get("MLFLOW_EXPERIMENT_ID")
    if shares_patient_data:
        assert (uri, experiment_id) == (SERVER, "7")
    else:
        directory = tmp_path if address is None else os.environ["MEDSWEEP_CACHE"]
        assert get_database_file(uri).is_relative_to(directory) and experiment_id is None
    assert os.environ[TRACKING_VARIABLE] == SERVER


def test_local_tracking_uri_overrides_ambient_server(tmp_path, ambient_server):
    uri = make_sqlite_uri(tmp_path / "mlflow.db")
    assert _choose_logging_store(tmp_path, uri, Options(tracking_uri=uri)).uri == uri


@pytest.mark.slow
def test_database_is_created_when_mlflow_is_imported(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "mlflow", raising=False)
    database = tmp_path / "logs" / "mlflow.db"
    with discard_model_logs():
        (store := LoggingStore(make_sqlite_uri(database), database, {})).use()
        assert not database.exists()
        store.find_spec("mlflow")
    assert query_database(database, "select name from experiments") == [("Default",)]
