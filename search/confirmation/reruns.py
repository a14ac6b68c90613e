"""Selects the trials that a confirmation trains, and runs them in a separate directory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from search.driver.continuation import count_seeds_to_run
from search.driver.preparation import Sweep, generate_sweep_id
from search.driver.run import Launch, Outcome, run_strategy
from search.errors import UsageError
from search.scheduler.strategy import make_listed_strategy
from search.selection.ranking import rank_trials
from search.sweep.directory import find_existing_manifest, get_reruns_directory, lock_directory
from search.sweep.identity import require_unedited
from search.sweep.manifest import Manifest
from search.sweep.study import read_summaries
from search.sweep.trial import Configuration, Fidelity, TrialSpec, TrialSummary

_RERUN_SEED_OFFSET = 1_000_000  # added to the search's first seed; no search uses that many seeds


def select_candidates(
    directory: Path, manifest: Manifest, trials: Sequence[TrialSummary], top: int
) -> list[Configuration]:
    """Return the `top` best configurations other than the baseline."""
    ranking = rank_trials(manifest, trials)
    if not ranking:
        raise UsageError(f"No configuration in {directory} is complete yet. Resume the sweep.")
    by_id = {trial.configuration.id: trial.configuration for trial in trials}
    candidates = [by_id[entry.id] for entry in ranking if not entry.is_baseline][:top]
    if not candidates:
        raise UsageError(
            f"Only the baseline is complete in {directory}, so there is no candidate to compare "
            "with it."
        )
    return candidates


def get_epochs_override(sweep: Sweep, epochs: int) -> int | None:
    """Return `epochs` if it differs from the sweep's max epochs, else None."""
    return None if epochs == sweep.manifest.space.epochs else epochs


def train_reruns(
    directory: Path,
    sweep: Sweep,
    configurations: Sequence[Configuration],
    seed_count: int,
    epochs: int,
    search_trials: Sequence[TrialSummary],
    launch: Launch,
) -> Outcome:
    """Train each configuration on `seed_count` seeds that no search uses, cycling through folds.

    Each value of `epochs` has a separate directory, study and MLflow experiment.

    Only two runs on the same fold show whether the seed has an effect. A configuration without such
    a pair, counting `search_trials`, trains once more on fold 0. That run is not ranked.
    """
    reruns_directory = get_reruns_directory(directory, get_epochs_override(sweep, epochs))
    with lock_directory(reruns_directory):
        keep_results = launch.options.keep_results
        manifest = _build_reruns_manifest(
            reruns_directory, sweep.manifest, seed_count, epochs, keep_results
        )
        # Extra seeds from a previous `confirm` are ranked too, unless --seeds 1 declares the
        # model deterministic.
        ranked_seeds = manifest.seeds[:1] if seed_count == 1 else manifest.seeds
        fold_count, fidelity = manifest.space.folds, Fidelity(epochs)
        specs = [
            TrialSpec(configuration, index % fold_count, seed, fidelity)
            for configuration in configurations
            for index, seed in enumerate(ranked_seeds)
        ]
        if len(ranked_seeds) <= fold_count:
            paired = {
                trial.configuration
                for trial in select_complete_trials(search_trials, epochs)
                if trial.spec.fold < len(ranked_seeds)
            }
            specs += [
                TrialSpec(configuration, 0, ranked_seeds[0] - 1, fidelity)
                for configuration in configurations
                if configuration not in paired
            ]
        strategy = make_listed_strategy(sweep.plan.search_space, specs, launch.options.concurrency)
        sweep = replace(sweep, manifest=manifest, plan=sweep.plan.with_space(epochs=epochs))
        outcome = run_strategy(reruns_directory, sweep, strategy, launch)
    space = outcome.manifest.space.model_copy(update={"seeds": len(ranked_seeds)})
    return replace(outcome, manifest=outcome.manifest.with_changes(space=space))


def select_complete_trials[T: TrialSummary](trials: Sequence[T], epochs: int) -> list[T]:
    """Return the complete trials whose max epochs equal `epochs`."""
    return [t for t in trials if t.state == "complete" and t.spec.fidelity == Fidelity(epochs)]


def _build_reruns_manifest(
    reruns_directory: Path, parent: Manifest, seed_count: int, epochs: int, keep_results: bool
) -> Manifest:
    """Return the manifest of the reruns: `parent` with a new id, new seeds and `epochs`."""
    first_seed = parent.space.first_seed + _RERUN_SEED_OFFSET
    overrides = {
        "id": generate_sweep_id(),
        "location": None,
        "planned_configurations": 0,
        "earlier": None,
    }
    if stored := find_existing_manifest(reruns_directory):
        trials = read_summaries(reruns_directory, stored)
        if trials and not keep_results:
            require_unedited(reruns_directory, stored.code, parent.code)
        seed_count = count_seeds_to_run(range(first_seed, first_seed + seed_count), trials)
        preserved_fields = ("id", "fingerprint", "versions", "storage")
        overrides |= {name: getattr(stored, name) for name in preserved_fields}
    space = parent.space.model_copy(
        update={"first_seed": first_seed, "seeds": seed_count, "epochs": epochs}
    )
    identity = parent.identity | {"epochs": epochs}
    return parent.with_changes(
        confirms=reruns_directory.parent.name, space=space, identity=identity, **overrides
    )
