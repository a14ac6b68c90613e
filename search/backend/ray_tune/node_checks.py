"""Verifies that a node can run trials before it gets any, and collects its GPUs' details."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from search.backend.readiness import NodeReport
from search.backend.resources import Node
from search.errors import UsageError

_CHECK_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class NodeRequirements:
    """What a node must provide, in addition to this release of medsweep."""

    storage: str | None = None
    files: Mapping[str, int] = field(default_factory=dict)  # sizes of those a model reads, by path
    gpus: bool = False


def check_nodes(nodes: Sequence[Node], requirements: NodeRequirements) -> dict[Node, NodeReport]:
    """Return each node's report, or raise a UsageError naming all that fail `requirements`."""
    expected_version = version("medsweep")

    def check_node(*arguments: Any) -> Any:  # nested, so that it reaches a node without medsweep
        from importlib.metadata import version

        try:
            if (installed_version := version("medsweep")) != expected_version:
                return f"it has medsweep {installed_version}, not {expected_version}"
            from search.backend.readiness import inspect_node
        except ImportError:
            return "medsweep is not installed there"
        return inspect_node(*arguments)

    # A process that has used CUDA holds GPU memory until it exits.
    task: Any = ray.remote(num_cpus=0, max_calls=int(requirements.gpus))(check_node)
    futures = {
        node: task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
        ).remote(
            int(node.gpus) if requirements.gpus else 0,
            requirements.storage,
            dict(requirements.files),
        )
        for node in nodes
    }
    ray.wait(list(futures.values()), num_returns=len(futures), timeout=_CHECK_TIMEOUT_SECONDS)
    reports, errors = {}, []
    for node, future in futures.items():
        try:
            report = ray.get(future, timeout=0)
        except ray.exceptions.GetTimeoutError:
            report = f"it did not respond within {_CHECK_TIMEOUT_SECONDS} s"
        except ray.exceptions.RayError:
            continue  # it has left the cluster; if not, its workers make the same checks
        if isinstance(report, str):
            errors.append(f"\n  {node.name}: {report}.")
        else:
            reports[node] = report
    if errors:
        raise UsageError(f"These nodes cannot run trials:{''.join(errors)}")
    return reports
