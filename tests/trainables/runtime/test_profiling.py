import pytest
import torch

from trainables.ortho_unet import OrthoUNet
from trainables.runtime import profiling

GB = 2**30


@pytest.mark.parametrize(
    ("free_gb", "required_gb", "expected_count"), [(80, 3, 4), (24, 8, 3), (8, 9, 1)]
)
def test_trials_per_gpu_is_limited_by_free_memory(free_gb, required_gb, expected_count):
    assert profiling.count_fitting_trials(free_gb * GB, required_gb * GB) == expected_count


def test_time_epoch_measures_durations_and_file_sizes(hearts):
    config, train, val = (
        OrthoUNet.Config(width=4),
        hearts.train.copy_head(8),
        hearts.val.copy_head(4),
    )
    cost = profiling.time_epoch(OrthoUNet, config, train, val, torch.device("cpu"), epochs=1)
    assert cost.train_seconds > 0
    assert cost.score_seconds > 0
    # Adam keeps two more numbers for each weight.
    assert cost.checkpoint_bytes / cost.weights_bytes == pytest.approx(3, abs=0.2)
