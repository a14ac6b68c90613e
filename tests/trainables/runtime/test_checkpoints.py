from pathlib import Path

import numpy as np
import pytest
import torch

from trainables.errors import DamagedFileError
from trainables.runtime import checkpoints

STORED_CHECKPOINTS = (
    Path(__file__).parents[2] / "stored/format-1/scans/sweeps/ortho_lambda-0526b0ae/checkpoints"
)


def test_checkpoint_round_trips_numpy_values():
    restored = checkpoints.round_trip_state(
        {"array": np.arange(3, dtype=np.int16), "best": np.float32(0.5)}
    )
    assert restored["array"].tolist() == [0, 1, 2]
    assert restored["best"] == 0.5


def test_final_weights_hold_no_optimiser():
    net = torch.nn.Linear(1, 1)
    state = {"net": net.state_dict(), "any name": torch.optim.Adam(net.parameters()).state_dict()}
    assert list(checkpoints.drop_optimisers(state)) == ["net"]


@pytest.mark.parametrize("name", ["4e2e45e945c5f5f1.checkpoint.pt", "4fefd118341f51f0.weights.pt"])
def test_damage_anywhere_in_a_file_of_format_1_is_detected(name):
    content = (STORED_CHECKPOINTS / name).read_bytes()
    assert checkpoints.deserialize_state(content)
    for start in np.linspace(0, len(content) - 4096, 12, dtype=int):
        for damaged in (content[:start] + bytes(4096) + content[start + 4096 :], content[:start]):
            with pytest.raises(DamagedFileError, match=f"{name} is damaged"):
                checkpoints.deserialize_state(damaged, name)


def test_flipped_bit_in_tensor_is_detected():
    content = bytearray(checkpoints.serialize_state({"w": torch.ones(10_000)}))
    content[len(content) // 2] ^= 1
    with pytest.raises(DamagedFileError):
        checkpoints.deserialize_state(bytes(content))


def test_checkpoint_loads_after_model_disables_crc32():
    torch.serialization.set_crc32_options(False)
    assert checkpoints.round_trip_state({"w": torch.ones(2)})["w"].tolist() == [1, 1]
