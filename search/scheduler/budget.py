"""Budget accounting. The unit is one full training: all epochs, at full size."""

import math
from collections.abc import Iterable, Sequence

from search.errors import UsageError
from search.scheduler.plan import Plan
from search.scheduler.replication import make_initial_replicates
from search.sweep.cost import compute_cost, compute_spent_cost
from search.sweep.manifest import Manifest
from search.sweep.trial import TrialSummary
from spaces.schema import Space

MIN_SCREENING_BUDGET = 1  # full trainings reserved for screening if a finalist has several runs

_ROUNDING_TOLERANCE = (
    1e-9  # floating-point tolerance, so that three costs of 1/3 sum to one training
)


def compute_committed_cost(manifest: Manifest, trials: Iterable[TrialSummary]) -> float:
    """Return the cost of `trials`, in full trainings.

    An unfinished or failed trial counts at its full cost, because it may still be trained. Any
    other counts at the cost that it has spent.
    """
    return math.fsum(
        compute_cost(manifest, t.spec.fidelity)
        if t.state in ("unfinished", "failed")
        else compute_spent_cost(manifest, t)
        for t in trials
    )


def count_committed_trainings(manifest: Manifest, trials: Iterable[TrialSummary]) -> int:
    """Return the smallest integer budget that covers the committed cost of `trials`."""
    return math.ceil(compute_committed_cost(manifest, trials) - _ROUNDING_TOLERANCE)


def count_affordable_runs(remaining_budget: float, cost: float = 1.0) -> int:
    """Return how many runs of `cost` fit in `remaining_budget`."""
    return max(0, math.floor(remaining_budget / cost + _ROUNDING_TOLERANCE))


def count_reserved_trainings(space: Space) -> int:
    """Count the trainings reserved for the remaining folds of a race's leader and baseline."""
    return max(0, space.folds - space.replicates) * (1 if space.baseline is None else 2)


def require_budget(plan: Plan, manifest: Manifest, stored_trials: Sequence[TrialSummary]) -> None:
    """Raise UsageError if the budget does not cover the replicates that run whatever the scores."""
    space, policy = plan.space, make_initial_replicates(plan.space)
    if space.budget is None:
        return
    stored_specs = {trial.spec for trial in stored_trials}
    configurations = set(plan.listed)
    if space.sampler != "grid":
        configurations |= {
            t.configuration for t in stored_trials if t.spec.fidelity == policy.fidelity
        }
    configurations -= {trial.configuration for trial in stored_trials if trial.state == "pruned"}
    new_trial_count = sum(
        spec not in stored_specs
        for configuration in configurations
        for spec in policy.list_specs(configuration)
    )
    is_sampled = space.sampler == "auto" or (space.sampler != "grid" and space.folds > 1)
    if not stored_trials and (not plan.listed or is_sampled):  # reserve one proposed configuration
        new_trial_count += policy.count
    elif new_trial_count and space.sampler == "auto" and configurations == {plan.baseline}:
        # Reserve one finalist in addition to the baseline's new runs.
        new_trial_count += policy.count
    required_budget = new_trial_count + count_committed_trainings(manifest, stored_trials)
    if not stored_trials:
        required_budget += count_reserved_trainings(space)
        if space.sampler == "auto" and space.folds > 1:
            required_budget += MIN_SCREENING_BUDGET
    if new_trial_count and required_budget > space.budget:
        raise UsageError(_describe_shortfall(space, required_budget))


def _describe_shortfall(space: Space, required_budget: int) -> str:
    """Return the error message for a `space.budget` below `required_budget`."""
    if space.folds == 1:
        work, remedy = "training each configuration with each seed", "search fewer configurations"
    elif space.sampler == "auto":
        finalists = "each finalist" if space.baseline is None else "the baseline and each finalist"
        seeds = f" with {space.seeds} seeds" if space.seeds > 1 else ""
        work = f"screening, and training {finalists} on all {space.folds} folds{seeds},"
        remedy = "lower data.folds"
    else:
        leader = "the best one" if space.baseline is None else "the best one and the baseline"
        work = f"training each configuration, and then {leader} on all {space.folds} folds,"
        remedy = "search fewer configurations"
    return (
        f"A budget of {space.budget} is too small: {work} takes {required_budget} trainings in "
        f"all. Pass --budget {required_budget} or more, or {remedy}."
    )
