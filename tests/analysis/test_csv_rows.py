import math

import pandas as pd
import pytest

from analysis.csv_rows import read_rows


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        *((name, name) for name in ("NA", "null", "nan", "None", "007", "1e3", "True", "'a", "")),
        ("'=1+1", "=1+1"),
        ("''=1+1", "'=1+1"),
        ("'-3", "-3"),
        ('"\'\ra"', "\ra"),
    ],
)
def test_read_rows_preserves_ids_and_scan_names(cell, text):
    rows = read_rows(f"patient,scan,dice\r\n{cell},{cell},0.5\r\n".encode())
    assert rows.to_dict("records") == [{"patient": text, "scan": text, "dice": 0.5}]


def test_read_rows_infers_other_column_types_and_unescapes_headers():
    rows = read_rows(b"'+d,n,ok,site\nnan,1,True,NA\n,2,False,'@x\n-inf,3,True,null\n")
    expected = {
        "+d": [math.nan, math.nan, -math.inf],
        "n": [1, 2, 3],
        "ok": [True, False, True],
        "site": ["NA", "@x", "null"],
    }
    pd.testing.assert_frame_equal(rows, pd.DataFrame(expected))


@pytest.mark.parametrize("content", [None, b"", b"\r\n"])
def test_read_rows_is_empty_without_content(content):
    assert read_rows(content).empty
