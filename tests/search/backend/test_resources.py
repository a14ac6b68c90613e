import pytest

from search.backend.resources import Node, TrialResources, choose_resources
from search.errors import UsageError
from search.options import Options


@pytest.mark.parametrize(
    ("options", "nodes", "trial_count", "expected", "slot_count"),
    [
        (Options(), [Node(8, 0)], 18, TrialResources(1, 0), 8),
        (Options(), [Node(8, 0)], 2, TrialResources(4, 0), 2),
        (Options(), [Node(32, 2)], 18, TrialResources(4, 1), 2),
        (Options(gpus_per_trial=0), [Node(4, 2)], 18, TrialResources(1, 0), 4),
        (Options(gpus_per_trial=0.4), [Node(8, 2)], 18, TrialResources(2, 0.4), 4),
        (Options(), [Node(0, 0), Node(4, 0), Node(16, 1)], 18, TrialResources(4, 1), 1),
        (Options(), [Node(16, 8), Node(16, 1)], 9, TrialResources(2, 1), 9),
        (Options(gpus_per_trial=1, wait_for_nodes=True), [Node(2, 0)], 18, TrialResources(1, 1), 0),
    ],
)
def test_default_resources_fill_nodes(options, nodes, trial_count, expected, slot_count):
    assert (
        choose_resources(options, nodes, trial_count) == expected
        and expected.count_slots(nodes) == slot_count
    )


def test_request_must_fit_single_node():
    with pytest.raises(UsageError, match=r"needs 6 CPUs on one node, but .* has 4 CPUs"):
        choose_resources(Options(cpus_per_trial=6), [Node(4, 0), Node(4, 0)], 1)
