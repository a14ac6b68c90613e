from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch

from trainables.contract import Evaluation
from trainables.errors import InputError
from trainables.runtime.scoring import as_files, parse_metrics


class MetaTensor(torch.Tensor):
    pass


WRAPPED = [
    True,
    np.bool_(True),
    np.float16(1),
    np.array(1),
    np.ones((1, 1)),
    torch.tensor(1),
    torch.ones(1, 1, requires_grad=True),
    torch.ones(1, dtype=torch.bfloat16),
    torch.ones(1).as_subclass(MetaTensor),
    [1],
    (torch.ones(1, requires_grad=True),),
    pd.Series([1.0], index=["liver"]),
    pd.DataFrame({5: [1.0]}),
    Decimal(1),
    Fraction(1),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", WRAPPED, ids=lambda value: type(value).__name__)
def test_named_metrics_unwraps_scalar_containers(value):
    metrics = parse_metrics({"dice": value}, "val", "evaluate")
    assert metrics == {"val/dice": 1.0}
    assert type(metrics["val/dice"]) is float


@pytest.mark.parametrize("value", [None, "high", [], [1, 2], np.ones(2), torch.ones(2), {"a": 1}])
def test_named_metrics_rejects_non_scalar_value(value):
    with pytest.raises(InputError, match=r"evaluate must return one number .* but dice is"):
        parse_metrics({"dice": value}, "val", "evaluate")


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({1: 0.5}, "a metric named 1. Name it with text"),
        ({("a", "/"): 0.5}, "Name it with text"),
        ({"dice": 0.5, "val/dice": 0.6}, "two metrics that are both recorded as val/dice"),
    ],
)
def test_named_metrics_requires_unique_string_names(returned, message):
    with pytest.raises(InputError, match=message):
        parse_metrics(returned, "val", "evaluate")


def test_as_files_unwraps_cells_and_gives_tables_unique_paths():
    rows = [{"patient": "NA", "dice": torch.tensor([0.5]), "label": np.array([1])}]
    files = as_files(Evaluation(rows=rows, tables={"a>5": [{"n": 1}], "a<5": [{"n": 2}]}))
    assert files == {
        "patients.csv": b"patient,dice,label\r\nNA,0.5,1\r\n",
        "tables/a_5.csv": b"n\r\n1\r\n",
        "tables/a_5_.csv": b"n\r\n2\r\n",
    }
