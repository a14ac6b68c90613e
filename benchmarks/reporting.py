"""The time and memory of `medsweep report` and `status`, as a sweep of 100-epoch trials grows.

python -m benchmarks.reporting [TRIALS ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.scripted_sweeps import run_toy_search


def measure_command(*arguments):
    """Return a command's seconds and peak memory in MB, as table cells.

    A new process starts the command, because a child inherits its parent's peak memory.
    """
    code = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
    start, script = time.monotonic(), Path(sys.executable).with_name("medsweep")
    peak = subprocess.check_output([sys.executable, "-c", code, script, *arguments])
    return f"{time.monotonic() - start:.1f} | {int(peak) / 1024:.0f}"


if __name__ == "__main__":
    print("| Trials | report, s | MB | status, s | MB |\n" + "| --- " * 5 + "|")
    for trials in map(int, sys.argv[1:] or (10, 250, 1000)):
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch, "sweep")
            run_toy_search(directory, f"trials={trials}", "epochs=100", "params.n={low=1,high=50}")
            report, status = (measure_command(name, directory) for name in ("report", "status"))
            print(f"| {trials} | {report} | {status} |", flush=True)
