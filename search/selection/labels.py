"""The names and parameters under which trials are displayed."""

from typing import Any

from search.sweep.cost import is_screening
from search.sweep.manifest import Manifest
from search.sweep.trial import Fidelity, TrialSummary


def describe_fidelity(manifest: Manifest, fidelity: Fidelity) -> str:
    text = f"{fidelity.epochs} of {manifest.space.epochs} epochs"
    return f"{text} with [screen]" if fidelity.reduced else text


def get_trial_params(manifest: Manifest, trial: TrialSummary) -> dict[str, Any]:
    """Return the parameters that a trial trained with, those of `[screen]` included."""
    reduced = manifest.space.active_screen.params if trial.spec.fidelity.reduced else {}
    return trial.configuration.params | reduced


def format_label(manifest: Manifest, trial: TrialSummary) -> str:
    return trial.configuration.format_label(manifest.space.label_parameters)


def format_trial_name(manifest: Manifest, trial: TrialSummary) -> str:
    """Return the label, with the fold, the seed and the max epochs where those vary."""
    words, fidelity = [format_label(manifest, trial)], trial.spec.fidelity
    if is_screening(manifest, fidelity):
        return f"{words[0]} ({describe_fidelity(manifest, fidelity)})"
    if manifest.space.folds > 1:
        words.append(f"fold={trial.spec.fold}")
    if len(manifest.seeds) > 1 or manifest.racing:
        words.append(f"seed={trial.spec.seed}")
    return " ".join(words).strip()
