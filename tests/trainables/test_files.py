import csv
import io
import re

from trainables.files import encode_csv


def test_csv_bytes_escapes_spreadsheet_formulas():
    assert encode_csv([{"=a": "=1+1", "b": -1.5}]) == b"'=a,b\r\n'=1+1,-1.5\r\n"


def test_csv_escaping_is_reversible():
    ids = ["NA", "null", "007", "=1+1", "'=1+1", "''-2", "'plain", "'", "@a", "\tb", "\rc", "a,\n="]
    text = encode_csv([{"patient": name} for name in ids]).decode()
    cells = [row["patient"] for row in csv.DictReader(io.StringIO(text, newline=""))]
    assert cells[:8] == ["NA", "null", "007", "'=1+1", "''=1+1", "'''-2", "'plain", "'"]
    assert [cell[1:] if re.match(r"'+[=+\-@\t\r]", cell) else cell for cell in cells] == ids
