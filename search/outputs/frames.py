"""Loads a sweep directory as the DataFrames that `analysis` works on."""

from collections.abc import Sequence
from pathlib import Path

from analysis.results import About, Results, build_trials_frame
from search.selection.description import describe_sweep, describe_trial
from search.selection.labels import get_trial_params
from search.sweep.directory import get_trial_directory
from search.sweep.manifest import Manifest
from search.sweep.trial import Trial


def build_results(directory: Path, manifest: Manifest, trials: Sequence[Trial]) -> Results:
    """Return the same `Results` that `analysis.tracked.load` reads from MLflow."""
    curves = {trial.number: trial.curve for trial in trials}

    def read_curve(number: int, metric: str) -> dict[int, float]:
        epochs = enumerate(curves[number], start=1)
        return {epoch: metrics[metric] for epoch, metrics in epochs if metric in metrics}

    def read_file(number: int, name: str) -> bytes | None:
        path = get_trial_directory(directory, number) / name
        return path.read_bytes() if path.exists() else None

    rows = [
        (
            {"sweep": directory.name, **describe_trial(manifest, t)},
            get_trial_params(manifest, t),
            t.last,
        )
        for t in trials
    ]
    about = About(**describe_sweep(manifest))
    pooled = {trial.number: trial.pooled for trial in trials}
    return Results(directory.name, about, build_trials_frame(rows), read_curve, read_file, pooled)
