"""Trains settings of a bundled `auto` space at each rung, and shows how well the rungs agree.

python -m benchmarks.simulations.recording SPACE OUT COUNT [PATH=VALUE ...]

The settings are COUNT quasi-random ones from the space's ranges, at quick size. OUT holds a sweep
for each rung and their scores in `table.csv`, so the command can be stopped and run again.
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd

from search.sweep.study import read_trials
from spaces.loader import load_space, parse_override


def run_and_read_scores(name, out, overrides):
    """Return the last score of each setting, with its searched values as the index."""
    flags = [word for text in overrides for word in ("--set", text)]
    command = "-m", "search.launch", "--space", name, "--quick", "--cpus-per-trial", "1"
    subprocess.run([sys.executable, *command, "--out", out, *flags], check=True)
    space = load_space(name).space
    [metric], names = space.objective, list(space.searched)
    rows = [t.configuration.params | t.last for t in read_trials(out) if t.spec.seed == 0]
    return pd.DataFrame(rows).set_index(names)[metric]


def record_rungs(name, out, count, overrides):
    space = load_space(
        name, quick=True, overrides=[parse_override(text) for text in overrides]
    ).space
    screen = space.active_screen
    rungs = {
        "screening": [f"epochs={screen.epochs}", f"data.size={screen.data.size}"],
        "middle": [f"epochs={max(1, round(space.epochs / 3))}"],
        "final": [],
    }
    overrides = [*overrides, "sampler=qmc", f"trials={count}"]
    table = pd.DataFrame(
        {
            rung: run_and_read_scores(name, out / rung, overrides + rung_overrides)
            for rung, rung_overrides in rungs.items()
        }
    )
    table.to_csv(out / "table.csv")
    print(table.corr(method="spearman").round(2))


if __name__ == "__main__":
    record_rungs(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
