import math
import random

import pytest
from mlflow.utils.validation import _validate_metric_name

from analysis.mlflow_store import schema
from analysis.mlflow_store.schema import decode_name, encode_name


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((name, name) for name in ("val/dice_gt_5", "a b-c.d", "t:1", "größe", "a/.b", "x" * 250)),
        ("val/dice>5mm", "val/dice:gt:5mm"),
        ("val/dice<5mm", "val/dice:lt:5mm"),
        ("val/dice:gt:5mm", "val/dice:colon:gt:colon:5mm"),
        ("a±b", "a:u00b1:b"),
        ("../a//", ":dot:./a/:empty:/:empty:"),
    ],
)
def test_encode_name_gives_readable_keys(name, key):
    assert (encode_name(name), decode_name(key)) == (key, name)


def test_encode_name_is_valid_in_mlflow_and_reversible():
    pieces = [*"a/.: <%\n\0😀", "..", "gt", ":gt:", "u003e", ":uffffff:", ":cut-0123456789abcdef:"]
    rng = random.Random(0)
    for _ in range(5000):
        name = "".join(rng.choices(pieces, k=rng.randrange(7)))
        _validate_metric_name(encode_name(name))
        assert decode_name(encode_name(name)) == name


def test_long_names_stay_distinct():
    names = ["x" * 300 + "a", "x" * 300 + "b", "<" * 100 + "a", "<" * 100 + "b", "a/" * 200]
    keys = {encode_name(name) for name in [*names, encode_name(names[0])]}
    assert len(keys) == 6
    for key in keys:
        _validate_metric_name(key)


@pytest.mark.parametrize(
    "value",
    [1, 1.0, True, None, math.inf, [8, 16], "1", "None", "'a'", "inf", "nan", "", " 1", "{[]: 1}"],
)
def test_encode_param_preserves_type(value):
    assert repr(schema.decode_param(schema.encode_param(value))) == repr(value)


def test_encode_param_does_not_quote_unambiguous_string():
    assert schema.encode_param("cosine") == "cosine"
