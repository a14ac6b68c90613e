"""Converts a sweep and its trials to the records of `analysis`, for reports, CSV and MLflow."""

from typing import Any

from search.selection.labels import format_label
from search.sweep.manifest import Manifest
from search.sweep.trial import TrialSummary
from spaces.parameters import Range


def describe_sweep(manifest: Manifest) -> dict[str, Any]:
    """Return the fields of `analysis.results.About`."""
    return {
        "space": f"{manifest.name} confirm" if manifest.confirms else manifest.name,
        "objective": manifest.objective,
        "searched": manifest.space.label_parameters,
        "seeds": list(manifest.seeds),
        "folds": manifest.folds,
        "budget": manifest.space.budget if manifest.racing else None,
        "sampler": manifest.space.sampler,
        "ranges": [name for name, v in manifest.space.searched.items() if isinstance(v, Range)],
        "quick": manifest.quick,
        "synthetic": manifest.synthetic,
        "notes": manifest.space.notes,
        "pooling": manifest.reporting.pooling,
        "references": manifest.reporting.references,
    }


def describe_trial(manifest: Manifest, trial: TrialSummary) -> dict[str, Any]:
    """Return the columns that every trial has."""
    return {
        "trial": trial.number,
        "configuration": trial.configuration.id,
        "label": format_label(manifest, trial),
        "variant": trial.configuration.variant,
        "fold": trial.spec.fold,
        "seed": trial.spec.seed,
        "state": trial.state,
        "baseline": trial.configuration.id == manifest.baseline,
        "epochs": trial.epochs,
    }
