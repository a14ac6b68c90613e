"""Determines whether a configuration's training depends on its seed."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import torch

from search.errors import SweepError
from search.sweep.storage import Storage
from search.sweep.trial import Metrics, Trial
from trainables.runtime import checkpoints

# State entries that can differ between two trainings of the same model.
_BOOKKEEPING_NAME = re.compile(
    r"(^|[\W_])(seed|rng|random_state|time|timestamp|runtime|seconds?|secs?|ms|duration|elapsed"
    r"|throughput|speed|per_s|memory|mem|pid|medsweep)($|[\W_])",
    re.IGNORECASE,
)


class IdenticalRerunsError(SweepError):
    """The reruns of the configuration with the id `configuration` are identical across seeds."""

    def __init__(self, message: str, configuration: str) -> None:
        super().__init__(message)
        self.configuration = configuration


@dataclass(frozen=True)
class _StateDigest:
    value: str
    has_parameters: bool  # whether the state holds a floating-point array


@dataclass(frozen=True, eq=False)
class StoredTrial:
    """A complete trial, and the storage of its weights."""

    trial: Trial
    storage: Storage

    @cached_property
    def state_digest(self) -> _StateDigest | None:
        """The hash of the numbers in the final weights, or None if the weights were deleted."""
        name = checkpoints.get_weights_filename(self.trial.key)
        content = self.storage.read(name)
        if content is None:
            return None
        digest, has_parameters = hashlib.sha256(), False
        for array in _iter_arrays(checkpoints.deserialize_state(content, name)):
            digest.update(array.tobytes())
            has_parameters |= array.dtype.kind == "f" and array.size > 1
        return _StateDigest(digest.hexdigest(), has_parameters)


def find_identical_seeds(runs: Sequence[StoredTrial], metric: str) -> list[int]:
    """Return the seeds whose trainings are identical, or [] if the training depends on the seed.

    `runs` have the same configuration and max epochs. Only runs on the same fold are compared. One
    pair with equal parameter arrays suffices. Without such arrays, a discrete `metric` can tie by
    chance, so every pair must be equal.
    """
    pairs = [
        (first, second)
        for first, second in combinations(runs, 2)
        if first.trial.spec.fold == second.trial.spec.fold
    ]
    identical = [pair for pair in pairs if _is_same_training(*pair, metric)]
    if len(identical) < len(pairs):
        identical = [pair for pair in identical if _has_parameters(*pair)]
    return sorted({run.trial.spec.seed for pair in identical for run in pair})


def _is_same_training(first: StoredTrial, second: StoredTrial, metric: str) -> bool:
    if first.trial.last[metric] != second.trial.last[metric]:  # the usual case reads no weights
        return False
    if first.state_digest and second.state_digest and first.state_digest != second.state_digest:
        return False
    return _has_parameters(first, second) or _format_curve(first, metric) == _format_curve(
        second, metric
    )


def _has_parameters(*runs: StoredTrial) -> bool:
    return all(run.state_digest and run.state_digest.has_parameters for run in runs)


def _format_curve(run: StoredTrial, metric: str) -> str:
    """Return the curves of `metric` and the losses as text. Other metrics may be timings."""

    def select_scores(metrics: Metrics) -> list[tuple[str, float]]:
        return sorted(
            item for item in metrics.items() if item[0] == metric or "loss" in item[0].lower()
        )

    return repr([select_scores(metrics) for metrics in run.trial.curve])


def _iter_arrays(state: Any) -> Iterator[np.ndarray]:
    """Yield each number and array in `state`, except those under a bookkeeping name."""
    if isinstance(state, Mapping):
        for name in sorted(state, key=str):
            if not _BOOKKEEPING_NAME.search(str(name)):
                yield from _iter_arrays(state[name])
    elif isinstance(state, list | tuple):
        for item in state:
            yield from _iter_arrays(item)
    elif isinstance(state, torch.Tensor):
        tensor = (state.dequantize() if state.is_quantized else state.to_dense()).detach()
        if tensor.is_floating_point():  # numpy has no bfloat16
            tensor = tensor.double()
        yield tensor.numpy(force=True)
    elif isinstance(state, np.ndarray | np.number | int | float):
        array = np.asarray(state)
        if array.dtype.kind != "O":  # an integer of over 64 bits is a generator's state
            yield array
