import pytest

from search.errors import UsageError
from search.tracking.store import resolve_artifact_location
from search.tracking.uri import choose_uri


def test_uri_precedence_is_flag_then_stored_then_environment(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:secret@ambient")
    assert choose_uri("http://flag", "http://own") == "http://flag"
    assert choose_uri(None, "http://own") == "http://own"
    assert (
        choose_uri(None, None) == choose_uri(None, "http://ambient") == "http://me:secret@ambient"
    )


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("databricks", "neither a server nor a database"),
        ("databricks://profile", "neither a server nor a database"),
        ("file:///mlruns", "neither a server nor a database"),
        ("mssql+pymssql://me:secret@127.0.0.1/db", "needs the Python package pymssql"),
    ],
)
def test_unsupported_store_is_rejected(uri, message):
    with pytest.raises(UsageError, match=message) as caught:
        choose_uri(uri, None)
    assert "secret" not in str(caught.value)


def test_artifacts_of_database_server_are_stored_in_sweep(tmp_path):
    location = resolve_artifact_location("postgresql://127.0.0.1/db", tmp_path, "id")
    assert location == (tmp_path / "mlartifacts").as_uri()
    assert (tmp_path / "mlartifacts" / ".gitignore").exists()
