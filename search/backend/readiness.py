"""Health checks that run on a node: the storage, the scan files and each GPU."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from search.sweep.storage import Storage
from trainables.errors import format_names
from trainables.runtime.device import CPU, Hardware, get_hardware
from trainables.runtime.gpus import UnusableGpuError, has_exclusive_gpus, verify_gpu

USE_CPU_HINT = "To train on CPUs, pass --gpus-per-trial 0"


@dataclass(frozen=True)
class NodeReport:
    hardware: list[Hardware]  # one per GPU, or the CPU if no GPU is used
    free_bytes: list[int]  # per GPU; 0 for one that trials cannot share
    core_count: int  # how many the node's processes may use


def inspect_node(gpu_count: int, storage: str | None, files: Mapping[str, int]) -> NodeReport | str:
    """Check that this node can use `storage`, `files` (sizes by path) and `gpu_count` GPUs.

    Returns a report, or the first error as a message without a final period.
    """
    try:
        if storage:
            Storage(storage).check()
    except OSError as error:
        return f"{error}. Set --storage to a directory that every node mounts, or an s3:// URI"
    if invalid_paths := [
        path for path, size in files.items() if _get_file_size(Path(path)) != size
    ]:
        return (
            f"{format_names(invalid_paths, 2)} cannot be read there, or differ in size. "
            'With data.view = "files", every node needs the scans at the same path'
        )
    try:
        verified_gpus = [_inspect_gpu(index) for index in range(gpu_count)]
    except UnusableGpuError as error:
        return f"{error}. {USE_CPU_HINT}"
    devices = [gpu for gpu, _ in verified_gpus] or [get_hardware(CPU)]
    is_shareable = bool(gpu_count) and not has_exclusive_gpus()
    return NodeReport(
        devices, [free if is_shareable else 0 for _, free in verified_gpus], count_usable_cores()
    )


def count_usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity mask."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _inspect_gpu(index: int) -> tuple[Hardware, int]:
    """Verify GPU `index`, and return its hardware description and free bytes."""
    if not verify_gpu(index):
        return Hardware("a busy GPU", "bfloat16"), 0
    with torch.cuda.device(index):
        return get_hardware(torch.device("cuda")), torch.cuda.mem_get_info()[0]


def _get_file_size(path: Path) -> int | None:
    return path.stat().st_size if os.access(path, os.R_OK) else None
