import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from analysis.statistics import Scored, compute_jackknife

ROWS = pd.DataFrame(
    [
        {"patient": "NA", "dice": 0.1, "overlap": 1, "site": "x"},
        {"patient": "NA", "dice": 0.3, "overlap": 2, "site": "y"},
        {"patient": 7, "dice": np.float32(0.5), "overlap": 6},
    ]
)


def test_default_pooling_is_column_mean():
    assert compute_jackknife(0.3, "val/dice", ROWS, None).without == {"7": 0.2, "NA": 0.5}


def test_declared_pooling_overrides_default():
    pooling = {"kind": "mean", "columns": ["overlap"]}
    assert compute_jackknife(3, "val/dice", ROWS, pooling).without == {"7": 1.5, "NA": 6}
    assert compute_jackknife(0.3, "val/dice", ROWS, pooling) == Scored(0.3)


@pytest.mark.parametrize(
    ("metric", "rows"),
    [("val/dice", ROWS), ("val/site", ROWS), ("val/other", ROWS), ("val/dice", pd.DataFrame([]))],
)
def test_rows_that_do_not_reproduce_metric_are_ignored(metric, rows):
    assert compute_jackknife(0.9, metric, rows, None) == Scored(0.9)


@pytest.mark.parametrize("pooling", [None, {"kind": "auc", "columns": ["truth", "logit"]}])
def test_auc_leaves_out_whole_patients(pooling):
    patients, labels, scores = np.random.default_rng(0).integers(0, [5, 2, 9], (90, 3)).T
    label, score = pooling["columns"] if pooling else ("label", "score")
    rows = pd.DataFrame({"patient": patients, label: labels > 0, score: scores})
    scored = compute_jackknife(roc_auc_score(labels, scores), "val/auc", rows, pooling)
    expected = {
        str(p): roc_auc_score(labels[patients != p], scores[patients != p]) for p in range(5)
    }
    assert scored.without == pytest.approx(expected)


def test_mean_ratio_pairs_columns_by_name_and_must_be_declared():
    counts = {"shared_x": [1, 3], "shared_y": [0, 1], "all_y": [0, 4], "all_x": [2, 6]}
    rows = pd.DataFrame({"patient": ["a", "b"], **counts})
    pooling = {"kind": "mean_ratio", "columns": ["shared_", "all_"]}
    assert compute_jackknife(0.375, "val/miou", rows, pooling).without == {"a": 0.375, "b": 0.5}
    assert compute_jackknife(0.375, "val/miou", rows, None).without == {}


def test_unknown_pooling_kind_is_rejected():
    with pytest.raises(ValueError, match=r"'median'\. Use one of mean, auc, mean_ratio"):
        compute_jackknife(0.3, "val/dice", ROWS, {"kind": "median", "columns": ["dice"]})
