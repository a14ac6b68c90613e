"""The base class of the two bundled trainables. A user's trainable needs no base class."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainables.contract import Data
from trainables.data.slices import Slices
from trainables.errors import InputError
from trainables.nn.precision import Precision, number_format

_LOSS_SCALE = "loss_scale"  # optional: only fp16 has it, and a trial may resume on another GPU type


class TorchTrainable:
    """A trainable whose whole state is that of some named networks and optimisers."""

    parts: Mapping[str, Any]  # the networks and optimisers, by name
    precision: Precision
    number_format = staticmethod(number_format)

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        if self.precision.scaler.is_enabled():
            state[_LOSS_SCALE] = self.precision.scaler.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        if _LOSS_SCALE in state:
            self.precision.scaler.load_state_dict(state[_LOSS_SCALE])

    @staticmethod
    def average_losses(steps: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, float]:
        """Average each loss over an epoch's `steps`, in the epoch's only device synchronisation."""
        means = [torch.stack([step[name] for step in steps]).mean() for name in steps[0]]
        return dict(zip(steps[0], torch.stack(means).tolist(), strict=True))


def require_slices(data: Data | None) -> Slices:
    """Return `data` if it is `Slices`, and otherwise raise InputError with the remedy."""
    if data is None:
        raise InputError("it needs scans. Add a [data] table to the space.")
    if not isinstance(data, Slices):
        raise InputError('it trains on slices. Remove data.view = "files".')
    return data
