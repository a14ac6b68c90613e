"""Finds and checks the nodes for trials or jobs, and chooses each worker's resources."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import ray

from search.backend import packing
from search.backend.ray_tune import cluster
from search.backend.ray_tune.job_pool import JobPool
from search.backend.ray_tune.node_checks import NodeRequirements, check_nodes
from search.backend.readiness import NodeReport
from search.backend.resources import Node, TrialResources, choose_resources
from search.backend.workload import Workload
from search.events import Listener, Notice
from search.options import Options


class Placement:
    """The nodes of a running Ray, and the resources of each worker on them.

    `parallel` is the maximum useful number of workers. `requirements.gpus` is ignored, and set from
    the chosen resources.
    """

    def __init__(
        self, options: Options, requirements: NodeRequirements, parallel: int, emit: Listener
    ) -> None:
        self._options, self._parallel, self._emit = options, parallel, emit
        self.nodes = cluster.list_live_nodes()
        is_gpu_use_undecided = options.wait_for_nodes and options.gpus_per_trial is None
        if is_gpu_use_undecided and not any(node.cpus >= 1 for node in self.nodes):
            self._wait_for_node(options.cpus_per_trial or 1)
        self.resources = choose_resources(options, self.nodes, parallel)
        self.reports: dict[Node, NodeReport] = {}
        self._requirements = replace(requirements, gpus=bool(self.resources.gpus))
        self._checked_nodes: set[Node] = set()
        if options.cluster or self.resources.gpus:
            self.check_new_nodes(self.nodes)

    def pack_gpus(self, workload: Workload) -> None:
        """Give each trial a fraction of a GPU if several fit, unless --gpus-per-trial is set."""
        options = self._options
        if options.gpus_per_trial is not None:
            return
        useful_count = packing.count_useful_trials_per_gpu(
            workload, self.nodes, options.cpus_per_trial or 1
        )
        if useful_count == 1:
            return
        pool = JobPool(workload.config.plugin, self.resources, 1, self._emit)
        with contextlib.closing(pool):
            trials_per_gpu = min(
                useful_count, packing.count_trials_per_gpu(workload, pool, self._get_free_bytes())
            )
        options = replace(options, gpus_per_trial=100 // trials_per_gpu / 100)
        self.resources = choose_resources(options, self.nodes, self._parallel)

    def count_slots(self, nodes: Sequence[Node]) -> int:
        """Count the trials to give Tune at once, on these nodes."""
        slots, options = self.resources.count_slots(nodes), self._options
        if options.wait_for_nodes:  # an autoscaler adds nodes for trials that it sees waiting
            slots = max(slots + 1, options.concurrency or 0)
        return min(slots, self._parallel)

    def check_new_nodes(self, nodes: Sequence[Node]) -> None:
        """Check each of `nodes` that is new and fits a worker. Raise UsageError if any fails."""
        new_nodes = [
            node
            for node in nodes
            if node not in self._checked_nodes and self.resources.count_slots([node])
        ]
        self._checked_nodes.update(new_nodes)
        reports = check_nodes(new_nodes, self._requirements) if new_nodes else {}
        min_free_bytes = min(self._get_free_bytes(), default=0)
        is_cpu_requested = self._options.gpus_per_trial == 0
        self.reports |= reports
        for node, report in reports.items():
            for message in _list_warnings(
                node, report, self.resources, is_cpu_requested, min_free_bytes
            ):
                self._emit(Notice(message, warning=True))

    def _get_free_bytes(self) -> list[int]:
        """Return the free memory of each GPU that has been checked."""
        return [free for report in self.reports.values() for free in report.free_bytes]

    def _wait_for_node(self, cpus: int) -> None:
        """Request `cpus` CPUs, so that an autoscaler adds a node, and wait for it.

        Whether the cluster has GPUs is unknown until a node joins.
        """
        self._emit(Notice("Waiting for a first node to join the cluster."))
        demand = ray.remote(num_cpus=cpus)(lambda: None).remote()
        while not ray.wait([demand], timeout=1)[0]:  # polls, to handle signals
            continue
        self.nodes = cluster.list_live_nodes()


def _list_warnings(
    node: Node,
    report: NodeReport,
    resources: TrialResources,
    is_cpu_requested: bool,
    min_free_bytes: int,
) -> list[str]:
    messages = []
    if node.cpus > report.core_count:
        messages.append(
            f"Ray counts {node.cpus:g} CPUs on {node.name}, which may use {report.core_count}. "
            f"Start it with --num-cpus {report.core_count}, or trials will slow one another."
        )
    if node.gpus and not (resources.gpus or is_cpu_requested):
        messages.append(
            f"This launch began on CPUs, so it leaves the GPUs of {node.name} idle. "
            "Stop it and resume to use them."
        )
    if resources.gpus < 1 and any(free < 0.9 * min_free_bytes for free in report.free_bytes):
        messages.append(
            f"A GPU of {node.name} has less free memory than those for which {resources.gpus:g} "
            "GPU per trial was chosen. If trials run out of memory, stop and resume."
        )
    return messages
