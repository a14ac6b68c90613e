"""The CPUs and GPUs of each trial, and how many trials fit on the nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from search.errors import UsageError
from search.options import Options

_MAX_DEFAULT_CPUS_WITH_GPU = 4
_UNLIMITED = 2**31


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    id: str = ""
    name: str = "this machine"

    def __str__(self) -> str:
        return f"{self.name} has {self.cpus:g} CPUs and {self.gpus:g} GPUs"


@dataclass(frozen=True)
class TrialResources:
    cpus: int
    gpus: float

    def count_slots(self, nodes: Sequence[Node]) -> int:
        """Count the trials that fit on these nodes at once."""
        return sum(
            min(int(node.cpus // self.cpus), _count_gpu_slots(node, self.gpus)) for node in nodes
        )

    def __str__(self) -> str:
        cpus = "1 CPU" if self.cpus == 1 else f"{self.cpus} CPUs"
        if not self.gpus:
            return cpus
        return f"{cpus} and {self.gpus:g} {'GPUs' if self.gpus > 1 else 'GPU'}"


def choose_resources(
    options: Options, nodes: Sequence[Node], parallel_trials: int
) -> TrialResources:
    """Return the per-trial resources in `options`, by default those that fill `nodes`.

    The default assumes at most `parallel_trials` at once. Raises UsageError if no node fits a
    trial, unless `options.wait_for_nodes` is set.
    """
    nodes_with_cpus = [node for node in nodes if node.cpus >= 1]
    gpus = options.gpus_per_trial
    if gpus is None:
        gpus = 1.0 if any(node.gpus >= 1 for node in nodes_with_cpus) else 0.0
    cpus = options.cpus_per_trial or _choose_default_cpus(nodes_with_cpus, gpus, parallel_trials)
    resources = TrialResources(cpus, gpus)
    if not resources.count_slots(nodes) and not options.wait_for_nodes:
        hint = ", or pass --wait-for-nodes if more will join" if nodes[0].id else ""
        raise UsageError(
            f"A trial needs {resources} on one node, but {'; '.join(map(str, nodes))}. "
            f"Lower --cpus-per-trial or --gpus-per-trial{hint}."
        )
    return resources


def _choose_default_cpus(nodes: Sequence[Node], gpus: float, parallel_trials: int) -> int:
    usable_nodes = [node for node in nodes if _count_gpu_slots(node, gpus)]
    # Nodes may have different GPU counts, and each GPU must get at least one core.
    trials_per_node = (
        parallel_trials if gpus else math.ceil(parallel_trials / max(1, len(usable_nodes)))
    )
    cpu_counts = [
        int(node.cpus // min(trials_per_node, _count_gpu_slots(node, gpus)))
        for node in usable_nodes
    ]
    cpus = max(1, min(cpu_counts, default=1))
    return min(cpus, _MAX_DEFAULT_CPUS_WITH_GPU) if gpus else cpus


def _count_gpu_slots(node: Node, gpus: float) -> int:
    """Count the trials that fit on the GPUs of `node`, if each needs `gpus` GPUs."""
    if not gpus:
        return _UNLIMITED
    if gpus >= 1:
        return int(node.gpus // gpus)
    return int(node.gpus) * int(1 / gpus + 1e-9)  # a fraction never spans two GPUs
