"""Checks the preconditions of `medsweep confirm`."""

from collections.abc import Sequence

from search.selection.labels import format_label
from search.selection.ranking import rank_trials
from search.sweep.manifest import Manifest
from search.sweep.trial import Trial


def find_cannot_confirm_reason(manifest: Manifest, trials: Sequence[Trial]) -> str | None:
    """Return why `medsweep confirm` would give no verdict, or None if it would give one."""
    if manifest.confirms:
        return f"These are the reruns of {manifest.confirms}, whose report has the verdict."
    if manifest.baseline is None:
        return "The space has no [baseline] to compare the best configuration with."
    for trial in trials:
        if trial.configuration.id == manifest.baseline and trial.state in ("failed", "diverged"):
            label = format_label(manifest, trial)
            return f"The baseline, {label}, {trial.state} in trial {trial.number}."
    if manifest.slices.get("test") == 0:
        return "The sweep has no test patients to test it on."
    if manifest.space.data and manifest.metric.startswith("train/"):
        return f"{manifest.metric} is measured in training, so test patients cannot confirm it."
    if all(entry.is_baseline for entry in rank_trials(manifest, trials)):
        return "No configuration other than the baseline is complete."
    return None
