import pytest

from search.redaction import redact_text, redact_uri


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("https://me:hunter2@host:5000/a", "https://host:5000/a"),
        ("s3://key:hunter2/x@y@bucket/a?region=x", "s3://bucket/a?region=x"),
        ("postgresql://host/db?password=hunter2&sslmode=x", "postgresql://host/db?sslmode=x"),
        ("s3://b/p?access_key=AK&secret_key=hunter2", "s3://b/p"),
        ("me:hunter2@host:5000", "host:5000"),
        ("s3://bucket/team@lab/x", "s3://bucket/team@lab/x"),
        ("http://host:5000/team@lab", "http://host:5000/team@lab"),
        ("sqlite:////home/me@site/mlflow.db", "sqlite:////home/me@site/mlflow.db"),
    ],
)
def test_credentials_are_removed(uri, public):
    assert redact_uri(uri) == public
    assert "hunter2" not in redact_text(f"cannot reach {uri} today", uri)
