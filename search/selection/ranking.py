"""Applies `analysis.ranking` to the trials of a sweep directory."""

from collections.abc import Iterable

from analysis.ranking import (
    RankedConfiguration,
    Replicate,
    count_required_replicates,
    rank_configurations,
    select_eligible_replicates,
)
from search.sweep.manifest import Manifest
from search.sweep.trial import Fidelity, TrialSummary


def rank_trials(manifest: Manifest, trials: Iterable[TrialSummary]) -> list[RankedConfiguration]:
    """Rank the configurations of `trials`, best first, by the rules of `analysis.ranking`.

    Only full-fidelity trials count. Except in a race, they must have one of `manifest.seeds`.
    """
    full_fidelity = Fidelity(manifest.space.epochs)
    full_trials = [
        (
            t.state,
            Replicate(t.number, t.configuration.id, t.spec.fold, t.spec.seed, t.last, t.pooled),
        )
        for t in trials
        if t.spec.fidelity == full_fidelity and (manifest.racing or t.spec.seed in manifest.seeds)
    ]
    return rank_configurations(
        select_eligible_replicates(full_trials),
        manifest.objective,
        manifest.baseline,
        count_required_replicates(len(manifest.seeds), manifest.folds, manifest.racing),
        manifest.folds,
        manifest.racing,
    )
