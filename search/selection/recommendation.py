"""The configuration that a sweep recommends, for `status`, the report and the model commands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from search.selection.outdated_verdict import find_outdated_reason
from search.selection.ranking import rank_trials
from search.sweep.confirmation_record import Confirmation, read_confirmation
from search.sweep.directory import MANIFEST, get_reruns_directory, read_manifest
from search.sweep.manifest import Manifest
from search.sweep.storage import Storage, get_storage
from search.sweep.study import read_summaries
from search.sweep.trial import TrialSummary


@dataclass(frozen=True)
class Recommendation:
    """The recommended configuration's complete trials, and the best of them."""

    trial: TrialSummary  # the best on validation
    ensemble: Sequence[TrialSummary]  # all of them
    directory: Path  # contains the trials: the sweep directory or its reruns directory
    manifest: Manifest  # of `directory`
    confirmation: Confirmation | None = None  # if the recommendation is based on one
    test_score: float | None = None  # of `trial`

    @property
    def storage(self) -> Storage:
        """The storage that contains the trials' weights."""
        return get_storage(self.directory, self.manifest.id, self.manifest.storage)


def get_recommendation(
    directory: Path, manifest: Manifest, trials: Sequence[TrialSummary]
) -> Recommendation | None:
    """Return the confirmed configuration, else the top-ranked one, or None if none is complete.

    If the candidate was worse on the test patients, the baseline is recommended. The best of a
    configuration's seeds is always selected on validation. An outdated verdict is ignored.
    """
    confirmation = read_confirmation(directory)
    if confirmation is None or find_outdated_reason(manifest, trials, confirmation):
        ranking = rank_trials(manifest, trials)
        return (
            _build_recommendation(directory, manifest, trials, ranking[0].id) if ranking else None
        )

    winner = confirmation.against if confirmation.verdict == "worse" else confirmation.chosen
    reruns = get_reruns_directory(directory, confirmation.epochs)
    if (reruns / MANIFEST).exists():
        rerun_manifest = read_manifest(reruns)
        stored = read_summaries(reruns, rerun_manifest)
        tested = [trial for trial in stored if trial.spec.seed in confirmation.seeds]
        if recommendation := _build_recommendation(
            reruns, rerun_manifest, tested, winner.configuration
        ):
            scores = dict(zip(confirmation.seeds, winner.test_by_seed or [], strict=False))
            test_score = scores.get(recommendation.trial.spec.seed)
            return replace(recommendation, confirmation=confirmation, test_score=test_score)
    # The reruns have been deleted, so fall back to the search's trials.
    recommendation = _build_recommendation(directory, manifest, trials, winner.configuration)
    return replace(recommendation, confirmation=confirmation) if recommendation else None


def find_best_trial(
    manifest: Manifest, trials: Sequence[TrialSummary], configuration: str
) -> TrialSummary | None:
    """Return the complete, full-epoch trial of `configuration` with the best validation score."""
    candidates = _select_complete_trials(manifest, trials, configuration)
    return max(candidates, key=lambda t: manifest.sign * t.last[manifest.metric], default=None)


def _build_recommendation(
    directory: Path, manifest: Manifest, trials: Sequence[TrialSummary], configuration: str
) -> Recommendation | None:
    ensemble = _select_complete_trials(manifest, trials, configuration)
    best = find_best_trial(manifest, ensemble, configuration)
    return Recommendation(best, ensemble, directory, manifest) if best else None


def _select_complete_trials(
    manifest: Manifest, trials: Sequence[TrialSummary], configuration: str
) -> list[TrialSummary]:
    return [
        trial
        for trial in trials
        if trial.configuration.id == configuration
        and trial.state == "complete"
        and trial.spec.fidelity.epochs == manifest.space.epochs
    ]
