"""A trial's specification (`TrialSpec`) and its results (`Trial`).

The field names of `Configuration`, `Fidelity`, `TrialSpec` and `Environment` are stored in the
study, so they cannot be renamed.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# "screened" is a finished screening trial. Only a "complete" trial is ranked and has weights.
State = Literal["complete", "screened", "pruned", "diverged", "failed", "unfinished"]
Metrics = dict[str, float]


@dataclass(frozen=True)
class Configuration:
    """One setting of the trainable's parameters. Two configurations are equal if their ids are."""

    id: str
    variant: str = field(compare=False)
    given: dict[str, Any] = field(compare=False)  # the values set by the space, without defaults
    params: dict[str, Any] = field(compare=False)  # every parameter, defaults included

    @property
    def structure_key(self) -> str:
        """A key that is equal for configurations with the same model structure.

        A float parameter, such as a loss weight, contributes only whether it is 0.
        """
        return repr([bool(v) if isinstance(v, float) else v for v in self.params.values()])

    def format_label(self, names: Sequence[str]) -> str:
        """Return the variant's name and the values of the parameters `names`, for display."""
        values = [
            f"{name}={format_value(self.params[name])}" for name in names if name in self.params
        ]
        return " ".join(filter(None, [self.variant, *values]))


@dataclass(frozen=True)
class Fidelity:
    """A trial's max epochs and resolution. Only scores of equal fidelity can be compared."""

    epochs: int
    reduced: bool = False  # on the smaller images, and with the parameters, of `[screen]`


@dataclass(frozen=True)
class TrialSpec:
    """The values that uniquely identify a trial within its sweep."""

    configuration: Configuration
    fold: int
    seed: int
    fidelity: Fidelity

    def compute_key(self, fingerprint: str) -> str:
        """Return the name of a new trial's checkpoint and MLflow run. A promotion keeps it."""
        coordinates = [self.configuration.id, self.fold, self.seed, self.fidelity.epochs]
        if self.fidelity.reduced:
            coordinates.append("reduced")
        return compute_digest([fingerprint, *coordinates])


@dataclass(frozen=True)
class Environment:
    """The software and hardware that trained a trial, from `first_epoch` on."""

    first_epoch: int
    versions: dict[str, str]  # of the libraries, and a hash of the trainable's source files
    device: str | None  # None for a trial stored in format 1
    cpus: int  # a different thread count gives slightly different scores
    precision: str | None = None  # if the trainable reports it

    @property
    def hardware(self) -> str:
        """The device with the precision, for display."""
        device = self.device or "not recorded"
        return f"{device} in {self.precision}" if self.precision else device


@dataclass(frozen=True)
class TrialSummary:
    """A trial's state and latest metrics, without its learning curve."""

    number: int
    key: str
    spec: TrialSpec
    state: State
    started: bool
    epochs: int  # trained so far
    last: Metrics  # of the latest epoch or, once it has ended with score = "best", of the best
    error: str
    environments: tuple[Environment, ...]  # several, if it was resumed in another environment
    pooled: Metrics  # the objectives over all folds of a seed, set on the last fold to complete
    attempt: int  # the number of its Optuna trial; a retry or a promotion gets a new one
    # It never read its max epochs, so a longer trial would train the same first epochs.
    ignores_max_epochs: bool

    @property
    def configuration(self) -> Configuration:
        return self.spec.configuration

    @property
    def can_continue(self) -> bool:
        """Whether a promotion continues this trial from its checkpoint."""
        return (
            self.state == "screened" and self.ignores_max_epochs and not self.spec.fidelity.reduced
        )


@dataclass(frozen=True)
class Trial(TrialSummary):
    curve: list[Metrics]  # of epochs 1, 2, ...
    times: list[int]  # when each epoch was recorded, in ms since 1970


def compute_digest(value: Any) -> str:
    """Return a short hash of the JSON-serialisable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def is_same_value(first: Any, second: Any) -> bool:
    """Return whether `first` equals `second`, treating two NaNs as equal."""
    return bool(first == second or (first != first and second != second))


def format_value(value: Any) -> str:
    """Format a value for display, a float with four significant digits."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
