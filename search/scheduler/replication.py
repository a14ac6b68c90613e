"""Replication policies, which choose the folds and seeds that a configuration is trained on."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from search.sweep.trial import Configuration, Fidelity, Trial, TrialSpec
from spaces.schema import Space


@dataclass(frozen=True)
class NewConfiguration:
    """A step that requests a configuration from the sampler and trains it at `fidelity`."""

    fidelity: Fidelity


Step = NewConfiguration | TrialSpec


class ReplicationPolicy(Protocol):
    """Decides which trials each configuration gets, and when to request a new configuration.

    `remaining_budget` is the uncommitted budget in full trainings, or 0 without a budget.
    `unproposed_count` is the number of configurations that the sampler can still propose.
    """

    def list_specs(self, configuration: Configuration) -> Sequence[TrialSpec]:
        """Return the trials that `configuration` gets unless its first trial is pruned."""

    def list_due_specs(
        self, configuration: Configuration, trials: Mapping[TrialSpec, Trial]
    ) -> Sequence[TrialSpec]:
        """Return the trials that `configuration` should have by now, given its `trials`."""

    def is_in_search(self, spec: TrialSpec) -> bool:
        """Return whether the stored trial with `spec` belongs to this search."""

    def select_next_step(
        self, trials: Sequence[Trial], remaining_budget: float, unproposed_count: int
    ) -> Step | None:
        """Return what to train after the due trials, or None if nothing is useful now."""

    def estimate_future_epochs(
        self, trials: Sequence[Trial], remaining_budget: float, unproposed_count: int
    ) -> list[int]:
        """Return the expected epoch count of each trial that future steps will add."""


@dataclass(frozen=True)
class FixedReplicates:
    """Trains each configuration `count` times: on each fold, then again with the next seed."""

    count: int
    folds: int
    first_seed: int
    fidelity: Fidelity
    wait_for_first: bool = False  # defer the other replicates until the first completes unpruned

    def make_spec(self, configuration: Configuration, index: int) -> TrialSpec:
        """Return the spec of replicate `index` of `configuration`, counting from 0."""
        seed_offset, fold = divmod(index, self.folds)
        return TrialSpec(configuration, fold, self.first_seed + seed_offset, self.fidelity)

    def list_specs(self, configuration: Configuration) -> list[TrialSpec]:
        return [self.make_spec(configuration, index) for index in range(self.count)]

    def list_due_specs(
        self, configuration: Configuration, trials: Mapping[TrialSpec, Trial]
    ) -> list[TrialSpec]:
        specs = self.list_specs(configuration)
        first = trials.get(specs[0])
        if self.wait_for_first and not (first and first.state == "complete"):
            return specs[:1]
        return specs

    def is_in_search(self, spec: TrialSpec) -> bool:
        return spec in self.list_specs(spec.configuration)

    def select_next_step(
        self, trials: Sequence[Trial], remaining_budget: float, unproposed_count: int
    ) -> Step | None:
        return NewConfiguration(self.fidelity) if unproposed_count else None

    def estimate_future_epochs(
        self, trials: Sequence[Trial], remaining_budget: float, unproposed_count: int
    ) -> list[int]:
        replicate_count = 1 if self.wait_for_first else self.count
        return [self.fidelity.epochs] * (unproposed_count * replicate_count)


def make_initial_replicates(space: Space) -> FixedReplicates:
    """Return the policy for the replicates that every configuration of `space` gets."""
    wait_for_first = space.pruner != "none"
    fidelity = Fidelity(space.epochs)
    return FixedReplicates(
        space.replicates, space.folds, space.first_seed, fidelity, wait_for_first
    )


class ListedSpecs:
    """A `ReplicationPolicy` that trains exactly the trials in `specs`."""

    def __init__(self, specs: Iterable[TrialSpec]) -> None:
        self._by_configuration = defaultdict(list)
        for spec in specs:
            self._by_configuration[spec.configuration].append(spec)

    def list_specs(self, configuration: Configuration) -> list[TrialSpec]:
        return self._by_configuration[configuration]

    def list_due_specs(
        self, configuration: Configuration, trials: Mapping[TrialSpec, Trial]
    ) -> list[TrialSpec]:
        return self.list_specs(configuration)

    def is_in_search(self, spec: TrialSpec) -> bool:
        return spec in self.list_specs(spec.configuration)

    def select_next_step(
        self, trials: Sequence[Trial], remaining_budget: float, unproposed_count: int
    ) -> None:
        return None

    def estimate_future_epochs(
        self, trials: Sequence[Trial], remaining_budget: float, unproposed_count: int
    ) -> list[int]:
        return []
