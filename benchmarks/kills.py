"""Kills the driver with SIGKILL at random moments, relaunches, and checks that nothing is lost.

python -m benchmarks.kills [KILLS [SEED]] [--race]
"""

import sys
import tempfile
from pathlib import Path

from harness.kills import run_kill_test

if __name__ == "__main__":
    numbers = [int(word) for word in sys.argv[1:] if word != "--race"]
    kills, seed = [*numbers, *(30, 0)[len(numbers) :]]
    with tempfile.TemporaryDirectory() as scratch:
        print(run_kill_test(Path(scratch), kills, seed, race="--race" in sys.argv))
