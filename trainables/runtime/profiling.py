"""Measures the time, disk space and GPU memory of a trial, by training on a sample."""

import contextlib
import gc
import time
from dataclasses import dataclass
from typing import Any

import torch

from trainables.contract import Context, Data, Trainable, TrainableClass
from trainables.data.cases import make_private_views
from trainables.data.slices import Slices
from trainables.runtime import checkpoints
from trainables.runtime.capabilities import get_capabilities
from trainables.runtime.device import synchronize_device
from trainables.runtime.functions.adapter import TrainingEnded
from trainables.runtime.runner import create_model
from trainables.runtime.scoring import evaluate_model

MAX_TRIALS_PER_GPU = 4
_MEMORY_MARGIN = 1.5  # for fragmentation, and for batches larger than those of the sample
_PROCESS_OVERHEAD_BYTES = 2**30  # the CUDA context and libraries of one process
_DEFAULT_BATCH_SIZE = 32  # for a Config with no field named batch_size


@dataclass(frozen=True)
class EpochCost:
    """The time that one epoch takes on a sample, and the size of the files that a trial saves."""

    train_seconds: float
    score_seconds: float
    checkpoint_bytes: int
    weights_bytes: int


def time_epoch(
    cls: TrainableClass,
    config: Any,
    train: Data | None,
    val: Data | None,
    device: torch.device,
    epochs: int,
) -> EpochCost:
    """Time the second epoch of a trial of `epochs` epochs. The first one only warms up."""
    train, val = make_private_views(train, val)
    model = create_model(cls, config, Context(train, device, max(2, epochs), 0, val))
    train_seconds, score_seconds = _run_epoch(model, 1, val, device)
    with contextlib.suppress(TrainingEnded):  # a function may train for only one epoch
        train_seconds, score_seconds = _run_epoch(model, 2, val, device)
    state = model.state_dict()
    return EpochCost(
        train_seconds,
        score_seconds,
        checkpoint_bytes=len(checkpoints.serialize_state(state)),
        weights_bytes=len(checkpoints.serialize_state(checkpoints.drop_optimisers(state))),
    )


def estimate_gpu_bytes(cls: TrainableClass, config: Any, train: Slices, val: Slices) -> int:
    """Estimate the GPU memory that a trial needs, with a margin.

    Trains on two batches, and then on twice as many slices. The growth in allocated memory is
    attributed to the data, and extrapolated to all of `train` and `val`.
    """
    slice_count = 2 * getattr(config, "batch_size", _DEFAULT_BATCH_SIZE)
    small_count, small_bytes = _measure_allocation(cls, config, train, val, slice_count)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()  # cuDNN's kernel search uses all the free memory
    large_count, large_bytes = _measure_allocation(cls, config, train, val, 2 * small_count)
    bytes_per_slice = max(0, large_bytes - small_bytes) / max(1, large_count - small_count)
    data_bytes = bytes_per_slice * (len(train) + len(val) - large_count)
    return add_memory_margin(torch.cuda.max_memory_reserved()) + int(data_bytes)


def add_memory_margin(peak_bytes: float) -> int:
    """Return the bytes to reserve for a process whose tensors peak at `peak_bytes`."""
    return int(_MEMORY_MARGIN * peak_bytes + _PROCESS_OVERHEAD_BYTES)


def count_fitting_trials(free_bytes: int, required_bytes: int) -> int:
    """Return how many trials of `required_bytes` each may share a GPU with `free_bytes`."""
    return max(1, min(MAX_TRIALS_PER_GPU, free_bytes // required_bytes))


def _measure_allocation(
    cls: TrainableClass, config: Any, train: Slices, val: Slices, slice_count: int
) -> tuple[int, int]:
    """Train on about `slice_count` slices a split. Return the total and the allocated bytes."""
    gc.collect()  # frees the previous model
    device, samples = (
        torch.device("cuda"),
        [split.select_first_patients(slice_count) for split in (train, val)],
    )
    train, val = (split.make_private_view() for split in samples)
    model = create_model(cls, config, Context(train, device, epochs=1, seed=0, val=val))
    model.train_epoch(1)
    # If `finish` ends the training, it frees the memory that is to be measured.
    evaluate_model(model, val, final=not get_capabilities(cls).finish_ends_training)
    return len(train) + len(val), torch.cuda.memory_allocated()


def _run_epoch(
    model: Trainable, epoch: int, val: Data | None, device: torch.device
) -> tuple[float, float]:
    """Train and score one epoch, and return the seconds that each took."""
    start = time.perf_counter()
    model.train_epoch(epoch)
    synchronize_device(device)
    train_end = time.perf_counter()
    evaluate_model(model, val)
    return train_end - start, time.perf_counter() - train_end
