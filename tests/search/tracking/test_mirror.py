import threading

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from analysis.mlflow_store.location import make_sqlite_uri
from harness.launching import check_mirror
from harness.scripted_sweeps import run_toy_search
from search.tracking.mirror import Mirror


@pytest.mark.parametrize(
    ("error", "recovers"), [("too many 429 error responses", True), ("Connection refused", False)]
)
def test_last_pass_retries_busy_store_but_not_unreachable_store(
    tmp_path, monkeypatch, error, recovers
):
    run_toy_search(tmp_path / "s", "trials=2")
    log_batch, failures = MlflowClient.log_batch, [MlflowException(error)]

    def log_batch_or_raise(*arguments, **options):
        if failures:
            raise failures.pop()
        return log_batch(*arguments, **options)

    monkeypatch.setattr(MlflowClient, "log_batch", log_batch_or_raise)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    closed, messages = threading.Event(), []
    closed.set()
    mirror = Mirror(tmp_path / "s", make_sqlite_uri(tmp_path / "mlflow.db"), messages.append)
    mirror.run(closed)
    assert {"error": error} in messages and (mirror.error is None) == recovers
    if recovers:
        check_mirror(tmp_path / "mlflow.db", tmp_path / "s")
