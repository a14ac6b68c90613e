"""The record for testing a resume: a saved state, and the result of uninterrupted training.

A trainable resumes exactly if training from the saved state gives the recorded result again.
"""

import contextlib
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from trainables.runtime.device import get_hardware
from trainables.runtime.scoring import Metrics

_MAX_SCHEDULER_STEPS = 16  # recorded for one epoch


class EpochResult(TypedDict):
    """What one epoch produced, in a form that a checkpoint can hold."""

    epoch: int
    metrics: Metrics  # the objectives and losses; other metrics may be timings
    checksums: dict[str, int]  # of the tensors and arrays in each top-level entry of the state
    scheduler_steps: list[int]  # see `record_scheduler_steps`
    platform: str  # results are bitwise reproducible only on an equal one


class ReplayRecord(TypedDict):
    start_epoch: int  # 0 if the trial had no earlier checkpoint
    start_state: torch.Tensor | None  # the bytes of the serialised state after `start_epoch`
    expected: EpochResult


@contextlib.contextmanager
def record_scheduler_steps() -> Iterator[deque[int]]:
    """Yield the latest step numbers that torch's learning rate schedulers reach in the block.

    A scheduler that lost its step count may change no score until many epochs later, so a short
    replay shows it only here. torch has no hook for a scheduler's step.
    """
    steps: deque[int] = deque(maxlen=_MAX_SCHEDULER_STEPS)

    def set_attribute(scheduler: LRScheduler, name: str, value: Any) -> None:
        if name == "last_epoch":
            steps.append(int(value))
        object.__setattr__(scheduler, name, value)

    LRScheduler.__setattr__ = set_attribute  # type: ignore[assignment]
    try:
        yield steps
    finally:
        del LRScheduler.__setattr__


def describe_platform(device: torch.device) -> str:
    name = (
        get_hardware(device).name
        if device.type == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def compute_checksums(state: Mapping[str, Any]) -> dict[str, int]:
    return {str(name): _compute_checksum(value) for name, value in state.items()}


def describe_difference(expected: EpochResult, actual: EpochResult) -> str | None:
    """Describe the first difference between `actual` and `expected`, or return None."""
    for name, value in expected["metrics"].items():
        actual_value = actual["metrics"].get(name, np.nan)
        if not np.array_equal(value, actual_value, equal_nan=True):
            return f"{name} is {actual_value:.9g} instead of {value:.9g}"
    for name, checksum in expected["checksums"].items():
        if actual["checksums"].get(name) != checksum:
            return f"the state's entry {name} differs"
    return None


def is_schedule_restored(expected: EpochResult, actual: EpochResult) -> bool:
    """Return whether the schedulers ended on the same steps. Constructing one adds earlier ones."""
    steps: Sequence[int] = expected["scheduler_steps"]
    return not steps or actual["scheduler_steps"][-len(steps) :] == steps


def _compute_checksum(value: Any) -> int:
    """Return the sum of the CRC-32 of each dense tensor and numeric array in `value`."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_compute_checksum, value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return 0
    if value.layout != torch.strided or value.is_quantized:
        return 0
    flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
