import json
from pathlib import Path

import pytest

from tests.support.commands import make_set_flags
from trainables.data.phantoms.brain import write_brains

SOURCE = """
import random, statistics, time
import torch

def score_cases(state, cases, x):
    rows = [{{"patient": c.patient, "score": {score}}} for c in cases]
    return {{"val/score": statistics.fmean(row["score"] for row in rows)}}, rows

def train(context, x: float = 0.0):
    torch.manual_seed({seed})
    state = {{"weights": torch.randn(3), "seed": context.seed, "elapsed_seconds": time.time()}}
    if context.val is None:
        return context.report({{"val/score": x + state["weights"][0].item() / 100}})
    state["patient_count"] = len(context.train)
    metrics, rows = score_cases(state, context.val, x)
    context.report(metrics, state=state, rows=rows)

def evaluate(context, data, x):
    return score_cases(context.state, data, x)
"""
SPACE = """
trainable = "train.py:train"
objective = { "val/score" = "max" }
epochs = 1
params.x = [0.3, 0.4]
baseline.x = 0.3
"""
DATA = 'data = { dataset = "brats", path = "scans", split = "split.json", view = "files" }'
SCORE = 'x + state["weights"][0].item() / 100 + x * int(c.patient[-2:]) / 100'


@pytest.fixture
def launch_function(medsweep):
    """Launch the sweep "s" of a function. `seed` and `score` are expressions in its source."""

    def launch_sweep(*assignments, seed="context.seed", score=SCORE, test_count=0, **options):
        if test_count and not Path("scans").exists():
            write_brains(Path("scans"), patient_count=4 + test_count, shape=(8, 16, 16))
            names = sorted(path.name for path in Path("scans").iterdir())
            split = {"train": names[:2], "val": names[2:4], "test": names[4:]}
            Path("split.json").write_text(json.dumps(split))
        Path("train.py").write_text(SOURCE.format(seed=seed, score=score))
        Path("space.toml").write_text(SPACE + (DATA if test_count else ""))
        arguments = "--space", "space.toml", "--out", "s", *make_set_flags(*assignments)
        return medsweep("launch", *arguments, **options)

    return launch_sweep
