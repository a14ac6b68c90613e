"""Optuna's pruners, which stop a poor trial early. They read their history from the study."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from optuna import pruners
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

_REDUCTION_FACTOR = 3  # one trial in this many passes each rung
_MIN_SAVED_FRACTION = 0.2  # of a trial's epochs


def compute_first_pruned_epoch(max_epochs: int) -> int:
    """Return the first epoch at which a trial of `max_epochs` may be pruned.

    That is a ninth of `max_epochs`, but not epoch 1 unless the trial has at most two epochs.
    """
    return max(min(2, max_epochs - 1), max_epochs // _REDUCTION_FACTOR**2, 1)


def is_worth_pruning(epoch: int, max_epochs: int) -> bool:
    """Return whether stopping after `epoch` saves enough epochs to justify losing the result."""
    return max_epochs - epoch >= _MIN_SAVED_FRACTION * max_epochs


def make_pruner(name: str, first_epoch: int, max_epochs: int) -> pruners.BasePruner | None:
    """Return the pruner called `name`, or None for "none". It prunes from `first_epoch` on."""
    match name:
        case "median":
            return _MedianOfConfigurations(n_startup_trials=3, n_warmup_steps=first_epoch)
        case "halving":
            return pruners.SuccessiveHalvingPruner(first_epoch, _REDUCTION_FACTOR)
        case "hyperband":
            return pruners.HyperbandPruner(first_epoch, max_epochs, _REDUCTION_FACTOR)
    return None


class _MedianOfConfigurations(pruners.MedianPruner):
    """A median pruner that compares a trial only with those of the same fold and seed.

    Optuna's median pruner would count each replicate of a configuration as a separate trial.
    """

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        peers: Any = _SameFoldAndSeed(study, trial)
        return super().prune(peers, trial)


@dataclass(frozen=True)
class _SameFoldAndSeed:
    """A view of `study` for the median pruner, filtered to the fold and seed of `reference`."""

    study: Study
    reference: FrozenTrial

    @property
    def direction(self) -> StudyDirection:
        return self.study.direction

    def get_trials(self, deepcopy: bool, states: Container[TrialState]) -> list[FrozenTrial]:
        def get_fold_and_seed(trial: FrozenTrial) -> tuple[int, int]:
            return trial.user_attrs.get("fold", 0), trial.user_attrs["seed"]

        return [
            t
            for t in self.study.get_trials(deepcopy, states)
            if get_fold_and_seed(t) == get_fold_and_seed(self.reference)
        ]
