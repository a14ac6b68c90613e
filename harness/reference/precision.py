"""Mixed precision for the hand-optimised (`expert`) variants of the literal methods."""

import torch

from trainables.runtime.device import get_fastest_format


def make_autocast(device, expert):
    """Enable half precision if `expert` is set and `device` supports it natively.

    Emulated half precision takes ten times as long.
    """
    dtype = getattr(torch, get_fastest_format(device))
    use_half_precision = expert and dtype != torch.float32
    return torch.autocast(
        device.type, dtype if use_half_precision else None, enabled=use_half_precision
    )
