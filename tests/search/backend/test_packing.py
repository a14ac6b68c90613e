from types import SimpleNamespace

import pytest

from search.backend import packing
from search.backend.resources import Node
from search.backend.workload import Fold
from search.sweep.trial import Configuration

GB = 2**30


def make_workload(data, trial_count, remaining_count=None):
    return SimpleNamespace(
        config=None,
        folds=[Fold(data.train, data.val)],
        examples=[Configuration("a", "", {}, {})],
        parallel_trials=trial_count,
        remaining_trials=remaining_count or trial_count,
    )


@pytest.mark.parametrize(
    ("trial_count", "remaining_count", "nodes", "cpus", "expected_per_gpu"),
    [
        (18, 18, [Node(64, 8)], 1, 2),  # with three per GPU, Ray would leave two GPUs idle
        (5, 5, [Node(64, 4)], 1, 1),
        (18, 3, [Node(64, 2)], 1, 1),  # a resume near the end
        (18, 18, [Node(16, 4)], 4, 1),  # the cores would suffice for the first GPU only
        (18, 18, [Node(0, 0), Node(8, 1), Node(6, 2)], 1, 3),
    ],
)
def test_gpus_are_shared_only_when_none_would_idle(
    hearts, trial_count, remaining_count, nodes, cpus, expected_per_gpu
):
    assert (
        packing.count_useful_trials_per_gpu(
            make_workload(hearts, trial_count, remaining_count), nodes, cpus
        )
        == expected_per_gpu
    )


def test_trials_per_gpu_uses_min_free_memory(hearts):
    workers = SimpleNamespace(map=lambda job, items: [15 * GB])
    assert packing.count_trials_per_gpu(make_workload(hearts, 18), workers, [80 * GB, 80 * GB]) == 4
    assert packing.count_trials_per_gpu(make_workload(hearts, 18), workers, [80 * GB, 40 * GB]) == 2


def test_failed_measurement_gives_whole_gpu(hearts):
    workers = SimpleNamespace(map=lambda job, items: 1 / 0)
    assert packing.count_trials_per_gpu(make_workload(hearts, 18), workers, [80 * GB]) == 1


def test_largest_parameter_values_are_measured_together(hearts):
    work, measured = make_workload(hearts, 18), []
    points = [{"width": 16, "batch": 8}, {"width": 64, "batch": 8}, {"width": 16, "batch": 64}]
    work.examples = [Configuration("", "", point, point) for point in points]
    workers = SimpleNamespace(map=lambda job, items: measured.extend(items[0]) or [GB])
    packing.count_trials_per_gpu(work, workers, [GB])
    assert measured == [*points, {"width": 64, "batch": 64}]
