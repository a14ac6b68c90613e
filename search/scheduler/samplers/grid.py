"""The sampler for configurations that are all known in advance."""

from collections.abc import Sequence

from search.scheduler.samplers.base import Proposal
from search.sweep.trial import Configuration, Trial


class GridSampler:
    """Lists its configurations and proposes no others."""

    remaining_count = 0
    exhausted = False

    def __init__(self, configurations: Sequence[Configuration]) -> None:
        self.listed = configurations
        self._members = set(configurations)

    def register_proposal(self, proposal: Proposal) -> bool:
        """Return whether the configuration is in the grid, which may have been narrowed."""
        return proposal.configuration in self._members

    def propose(self) -> None:
        return None

    def record_results(self, trials: Sequence[Trial]) -> None:
        """Do nothing: a grid does not depend on results."""
