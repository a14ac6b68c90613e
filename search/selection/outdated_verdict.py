"""Determines whether a stored verdict still describes its sweep."""

from collections.abc import Sequence

from search.selection.labels import format_label
from search.selection.ranking import rank_trials
from search.sweep.confirmation_record import Confirmation, Finalist
from search.sweep.manifest import Manifest
from search.sweep.trial import Configuration, TrialSummary


def find_outdated_reason(
    manifest: Manifest, trials: Sequence[TrialSummary], confirmation: Confirmation
) -> str | None:
    """Return why `confirmation` no longer decides the recommendation, or None if it does.

    A new top-ranked configuration does not outdate the verdict if it was rerun, because the reruns
    have already compared it with the chosen one.
    """
    labels = {trial.configuration.id: format_label(manifest, trial) for trial in trials}
    if confirmation.identical_reruns:
        return "its reruns were identical across seeds"
    if manifest.baseline != confirmation.against.configuration:
        if manifest.baseline is None:
            return "the sweep no longer has a baseline"
        label = labels.get(manifest.baseline)
        return f"the baseline has changed to {label}" if label else "the baseline has changed"
    finalists = filter(None, [confirmation.chosen, confirmation.challenger, confirmation.against])
    rerun_ids = {*confirmation.contenders, *(finalist.configuration for finalist in finalists)}
    ranking = rank_trials(manifest, trials)
    if ranking and ranking[0].id not in rerun_ids:
        return f"{labels[ranking[0].id]} now ranks first, and was not rerun"
    return None


def describe_outdated_verdict(
    manifest: Manifest, trials: Sequence[TrialSummary], confirmation: Confirmation
) -> str | None:
    """Return the text that replaces `confirmation.sentence`, or None if the verdict is current."""
    reason = find_outdated_reason(manifest, trials, confirmation)
    if reason is None:
        return None
    candidate = _format_label(manifest, confirmation.challenger or confirmation.chosen)
    baseline = _format_label(manifest, confirmation.against)
    subject = baseline if candidate == baseline else f"{candidate} against {baseline}"
    return (
        f"The verdict of confirm on {subject} is outdated: {reason}. "
        "The recommendation follows the current ranking, and is not confirmed."
    )


def _format_label(manifest: Manifest, finalist: Finalist) -> str:
    configuration = Configuration(finalist.configuration, finalist.variant, {}, finalist.params)
    return (
        configuration.format_label(manifest.space.label_parameters) or "the previous configuration"
    )
