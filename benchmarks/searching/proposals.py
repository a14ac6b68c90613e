"""Seconds for each of `auto`'s next 100 steps, in a search of 8 parameters that has many trials.

python -m benchmarks.searching.proposals [TRIALS]

The first step is that of a resumed sweep, which fits the surrogate model from scratch.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.searching.ours import METRIC, make_sweep
from benchmarks.searching.tables import Task, load_public_tables
from search.scheduler.scheduler import Scheduler
from search.scheduler.strategy import make_search_strategy
from search.sweep.study import StudyWriter
from search.sweep.trial import Fidelity, TrialSpec


def compute_metrics(spec):
    return {METRIC: -sum((x - 0.3) ** 2 for x in spec.configuration.params.values())}


def main(count):
    sweep = make_sweep(Task(load_public_tables(0)[-1], "good", 0), budget=count // 2)
    plan, rng = sweep.plan.with_space(trials=None), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        study = StudyWriter(Path(directory), sweep.manifest, in_memory=True)
    for _ in range(count):
        point = {name: rng.random() for name in plan.space.searched}
        spec = TrialSpec(plan.build_configuration("", point), 0, 0, Fidelity(3))
        trial = study.start(study.add(spec, point, plan.search_space.distributions, {}))
        for _ in range(3):
            trial = study.add_epoch(trial, compute_metrics(spec))
        study.end(trial, "screened")
    scheduler, seconds = Scheduler(study, make_search_strategy(plan, None, sweep.manifest)), []
    scheduler.start_next()  # the baseline
    for _ in range(100):
        start = time.perf_counter()
        trial = scheduler.start_next()
        seconds.append(time.perf_counter() - start)
        for _ in range(trial.spec.fidelity.epochs):
            scheduler.add_epoch(trial.key, compute_metrics(trial.spec))
        scheduler.end_trial(
            trial.key, "screened" if trial.spec.fidelity.epochs < 27 else "complete"
        )
    proposed = len({trial.configuration for trial in scheduler.list_trials()}) - count - 1
    print(f"median {np.median(seconds):.3f} s, longest {max(seconds):.3f} s; {proposed} proposals")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
