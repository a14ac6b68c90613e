"""Chooses how many trials share a GPU by default, from a trial's measured GPU memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from search.backend.base import Workers, run_job
from search.backend.resources import Node
from search.backend.workload import Fold, WorkerConfig, Workload
from trainables.data.slices import Slices
from trainables.runtime import profiling

_MAX_KIND_COUNT = 8  # of configurations; with more, measuring would cost more than it saves


def count_useful_trials_per_gpu(
    workload: Workload, nodes: Sequence[Node], cpus_per_trial: int
) -> int:
    """Return the maximum number of trials per GPU that leaves no GPU idle, ignoring memory.

    Ray fills one GPU before it uses the next, so trials share GPUs only if there are enough trials
    and CPUs to give every GPU the same number. Returns 1 if the memory of `workload` cannot be
    measured.
    """
    gpu_nodes = [node for node in nodes if node.gpus >= 1 and node.cpus >= cpus_per_trial]
    has_slices = isinstance(workload.folds[0].train, Slices)
    if not (gpu_nodes and has_slices and len(_select_param_sets(workload)) <= _MAX_KIND_COUNT):
        return 1
    trial_count = min(workload.parallel_trials, workload.remaining_trials)
    trial_limit = trial_count // sum(node.gpus for node in gpu_nodes)
    cpu_limit = min(node.cpus // cpus_per_trial // node.gpus for node in gpu_nodes)
    return max(1, int(min(trial_limit, cpu_limit)))


def count_trials_per_gpu(workload: Workload, workers: Workers, free_bytes: Sequence[int]) -> int:
    """Return how many trials fit in the minimum of `free_bytes`, which has one value per GPU.

    A trial's memory is measured on `workers`. Returns 1 if that fails.
    """
    measure = partial(_measure_max_bytes, workload.config, workload.folds[0])
    try:
        trial_bytes = run_job(workers, measure, _select_param_sets(workload))
    except (Exception, SystemExit):  # each trial will report its own error
        return 1
    return profiling.count_fitting_trials(min(free_bytes, default=0), trial_bytes)


def _select_param_sets(workload: Workload) -> list[dict[str, Any]]:
    """Return the parameters for each `structure_key`, plus a set of the maximum integers."""
    param_sets = list(
        {example.structure_key: example.given for example in workload.examples}.values()
    )
    largest = param_sets[-1] | {
        name: max(params[name] for params in param_sets if type(params.get(name)) is int)
        for name, value in param_sets[-1].items()
        if type(value) is int
    }
    return param_sets if largest in param_sets else [*param_sets, largest]


def _measure_max_bytes(
    config: WorkerConfig, fold: Fold, device: torch.device, param_sets: list[Any]
) -> int:
    """Return the maximum GPU memory, in bytes, that any of `param_sets` needs."""
    assert isinstance(fold.train, Slices) and isinstance(fold.val, Slices)
    trainable = config.plugin.load()
    configs = [config.build_config(trainable, params) for params in param_sets]
    return max(
        profiling.estimate_gpu_bytes(trainable, trainable_config, fold.train, fold.val)
        for trainable_config in configs
    )
