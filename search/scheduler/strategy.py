"""Combines a sampler, a replication policy and a pruner into a search strategy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optuna.pruners import BasePruner

from search.scheduler.plan import Plan
from search.scheduler.pruners import make_pruner
from search.scheduler.racing import Race
from search.scheduler.replication import ListedSpecs, ReplicationPolicy, make_initial_replicates
from search.scheduler.samplers.base import Sampler
from search.scheduler.samplers.grid import GridSampler
from search.scheduler.samplers.optuna_sampler import ADAPTIVE_SAMPLERS, OptunaSampler
from search.scheduler.search_space import SearchSpace
from search.sweep.manifest import Manifest
from search.sweep.trial import Configuration, TrialSpec
from spaces.errors import SpaceError
from trainables.data.dataset import Dataset


@dataclass(frozen=True)
class Strategy:
    search_space: SearchSpace
    sampler: Sampler
    replication: ReplicationPolicy
    # The maximum useful number of concurrent trials. It depends on the whole sweep, not on the
    # remaining work, so that a resumed trial gets the same number of threads as before.
    parallel_trials: int
    pruner: BasePruner | None = None
    never_pruned: Configuration | None = None
    budget: int | None = None  # in full trainings


def make_search_strategy(
    plan: Plan, dataset: Dataset | None, manifest: Manifest, concurrency: int | None = None
) -> Strategy:
    """Build the strategy that `plan.space` describes. `concurrency` limits concurrent trials."""
    space = plan.space

    def try_build_configuration(searched: dict[str, Any]) -> Configuration | None:
        try:
            configuration = plan.build_configuration("", space.fixed | searched)
            plan.check([configuration], dataset)
        except SpaceError:  # values that are valid separately may be invalid in combination
            return None
        return configuration

    initial_replicates, adaptive = (
        make_initial_replicates(space),
        ADAPTIVE_SAMPLERS.get(space.sampler),
    )
    race = Race(initial_replicates, manifest)
    policy: ReplicationPolicy = race if space.budget else initial_replicates
    if space.sampler == "auto":
        from search.scheduler.screening import assembly  # importing scikit-learn takes a second

        policy, adaptive = assembly.make_screening(plan, race)
    sampler: Sampler = GridSampler(plan.listed)
    if space.sampler != "grid":
        sampler = OptunaSampler(
            space, plan.search_space, plan.listed, try_build_configuration, adaptive
        )
    parallel_trials = _limit_concurrency(
        _count_parallel_configurations(plan, concurrency) * space.replicates, concurrency
    )
    pruner = make_pruner(space.pruner, manifest.first_pruned_epoch, space.epochs)
    return Strategy(
        plan.search_space, sampler, policy, parallel_trials, pruner, plan.baseline, space.budget
    )


def make_listed_strategy(
    search_space: SearchSpace, specs: Sequence[TrialSpec], concurrency: int | None = None
) -> Strategy:
    """Build a strategy that trains exactly the trials in `specs`, without pruning."""
    configurations = list(dict.fromkeys(spec.configuration for spec in specs))
    parallel_trials = _limit_concurrency(len(specs), concurrency)
    return Strategy(search_space, GridSampler(configurations), ListedSpecs(specs), parallel_trials)


def _count_parallel_configurations(plan: Plan, concurrency: int | None) -> int:
    """Return the maximum number of configurations to train concurrently.

    An adaptive sampler gets a lower limit, because it cannot adapt if it proposes all
    configurations before the first result.
    """
    space = plan.space
    count = len(plan.listed) if space.sampler == "grid" else space.configuration_count
    if space.sampler == "auto":
        return min(count, concurrency or max(8, space.budget or 0))
    if space.sampler in ADAPTIVE_SAMPLERS and not concurrency:
        return min(count, max(4, count // 4))
    return count


def _limit_concurrency(trial_count: int, concurrency: int | None) -> int:
    return min(trial_count, concurrency or trial_count)
