"""The number format that the bundled methods compute in, with loss scaling where that is fp16."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainables.runtime.device import get_fastest_format


def number_format(config: Any, fastest: str) -> str:
    """Return the dtype name for `config.precision`, on a device whose fastest is `fastest`."""
    return fastest if config.precision == "auto" else "float32"


class Precision:
    """Runs forward passes and optimiser steps in the format that a configuration asks for."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self.dtype = getattr(torch, number_format(config, get_fastest_format(device)))
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self._device = device
        if device.type == "cuda":
            # By default cuDNN would round float32 to TF32, which has the ten bits of fp16.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
            torch.backends.cudnn.benchmark = True  # every training batch has the same shape

    def autocast(self, for_input_gradients: bool = False) -> torch.autocast:
        """Return the autocast context for a network's forward pass.

        With `for_input_gradients`, fp16 falls back to float32: an image's gradient has no loss
        scale, and would underflow.
        """
        use_float32 = self.dtype == torch.float32 or (
            for_input_gradients and self.scaler.is_enabled()
        )
        return torch.autocast(
            self._device.type, None if use_float32 else self.dtype, enabled=not use_float32
        )

    def step_optimisers(self, loss: Tensor, optimisers: Sequence[torch.optim.Optimizer]) -> None:
        """Backpropagate `loss` and step each of `optimisers`. No other weights get a gradient."""
        weights = [p for o in optimisers for group in o.param_groups for p in group["params"]]
        for optimiser in optimisers:
            optimiser.zero_grad()
        self.scaler.scale(loss).backward(inputs=weights)
        for optimiser in optimisers:
            self.scaler.step(optimiser)
        self.scaler.update()
