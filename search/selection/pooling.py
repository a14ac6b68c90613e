"""Pools a configuration's out-of-fold rows into one score, in which every patient counts once."""

from collections.abc import Sequence
from pathlib import Path

from search.sweep.directory import get_trial_directory
from search.sweep.manifest import Manifest
from search.sweep.trial import Metrics, TrialSummary


def compute_pooled_scores(
    directory: Path, manifest: Manifest, finishing: TrialSummary, siblings: Sequence[TrialSummary]
) -> Metrics:
    """Return the pooled objectives if `finishing` is the last fold of its seed to complete.

    Otherwise return {}. An objective that cannot be computed from the trainable's rows is omitted,
    and is then ranked by its mean over folds.
    """
    spec = finishing.spec
    others = [
        trial
        for trial in siblings
        if trial.state == "complete"
        and (trial.spec.seed, trial.spec.fidelity) == (spec.seed, spec.fidelity)
    ]
    if manifest.folds == 1 or len(others) + 1 < manifest.folds:
        return {}
    from analysis.csv_rows import read_rows  # pandas is slow to import
    from analysis.statistics import pool_folds

    trials = [*others, finishing]
    files = [get_trial_directory(directory, trial.number) / "patients.csv" for trial in trials]
    rows = [read_rows(file.read_bytes() if file.exists() else None) for file in files]
    pooled = {}
    for metric in manifest.objective:
        values = [trial.last[metric] for trial in trials]
        score = pool_folds(values, metric, rows, manifest.reporting.pooling.get(metric))
        if score is not None:
            pooled[metric] = score
    return pooled
