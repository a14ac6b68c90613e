import pytest

from search.errors import UsageError
from search.options import Options


@pytest.mark.parametrize(
    ("text", "seconds"), [("2h", 7200), ("1h 30m", 5400), ("0.5m", 30), ("9", 9)]
)
def test_timeout_is_parsed_to_seconds(text, seconds):
    assert Options(timeout=text).timeout_seconds == seconds


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"trial_timeout": "soon"}, "--trial-timeout should be like"),
        ({"trial_timeout": "0"}, "--trial-timeout must be more than 0"),
        ({"concurrency": 0}, "--concurrency must be 1 or more"),
        ({"gpus_per_trial": 1.5}, "--gpus-per-trial must be"),
        ({"wait_for_nodes": True}, "needs --address"),
    ],
)
def test_invalid_value_names_flag(values, message):
    with pytest.raises(UsageError, match=message):
        Options(**values).validate()
