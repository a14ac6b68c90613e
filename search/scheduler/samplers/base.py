"""The protocol that the scheduler requires of a sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from search.sweep.trial import Configuration, Trial


@dataclass(frozen=True)
class Proposal:
    configuration: Configuration
    # Sampler state, restored on resume.
    system_attrs: Mapping[str, Any] = field(default_factory=dict)


class Sampler(Protocol):
    @property
    def listed(self) -> Sequence[Configuration]:
        """The configurations that are known before any result. They run first, in this order."""

    @property
    def remaining_count(self) -> int:
        """The number of configurations that it will still propose."""

    @property
    def exhausted(self) -> bool:
        """Whether it ran out of configurations before proposing the requested number."""

    def register_proposal(self, proposal: Proposal) -> bool:
        """Register a stored or listed configuration. Return whether it belongs to the search."""

    def propose(self) -> Proposal | None:
        """Return a configuration that has not been tried, or None if there is none."""

    def record_results(self, trials: Sequence[Trial]) -> None:
        """Record the results of one configuration's `trials`, all of which have ended."""
