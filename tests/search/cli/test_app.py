import subprocess
import sys

import pytest

from harness.scripted_sweeps import run_toy_search
from trainables.data.phantoms.brain import write_brains

PRINT_IMPORTS_SCRIPT = """
import sys
from search.cli.app import COMMANDS, dispatch
dispatch("medsweep", sys.argv[1:], COMMANDS)
print(sorted({"torch", "ray", "mlflow", "pandas", "scipy", "matplotlib"} & sys.modules.keys()))
"""


@pytest.mark.parametrize("arguments", [["--help"], ["status", "s"]])
def test_help_and_status_import_no_large_library(tmp_path, arguments):
    run_toy_search(tmp_path / "s", "trials=2", "seeds=2")
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_IMPORTS_SCRIPT, *arguments], cwd=tmp_path
    )
    assert output.splitlines()[-1] == b"[]"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--space", "alpha"], "neither a bundled space nor a file"),
        (["--epochs", "many"], "--epochs"),
        (["--timeout", "soon"], "--timeout should be like"),
        (["--set", "params.tau=hot"], "params.tau should be a number"),
        (["--data", "nowhere"], "does not exist"),
        (["--data", "scans"], "Phantom_001_seg.nii.gz: not a readable"),
        (["--out", "scans"], "holds files but no sweep"),
        (["--out", "/proc/sweep"], "Cannot write to /proc/sweep"),
        (["--tracking-uri", "file:///mlruns"], "neither a server nor a database"),
        (["--storage", "gs://bucket"], "--storage must be a directory or an s3:// URI"),
    ],
)
def test_invalid_input_prints_single_error_and_starts_nothing(
    medsweep, tmp_path, arguments, message
):
    write_brains(tmp_path / "scans", patient_count=4, shape=(4, 16, 16))
    (tmp_path / "scans" / "Phantom_001" / "Phantom_001_seg.nii.gz").write_text("<html>")
    space = [] if "--space" in arguments else ["--space", "alpha_grid"]
    output = medsweep("launch", *space, *arguments, status=2)
    assert message in output and output.count("Error: ") == 1 and "Traceback" not in output
    assert [path.name for path in tmp_path.iterdir()] == ["scans"]
