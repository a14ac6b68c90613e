"""The layers that both networks share. On a CPU they use the faster implementations in `fused`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.runtime.device import CPU, get_fastest_format

# With fewer channels or pixels, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS, _MIN_WINOGRAD_PIXELS = 40, 16
# With Intel's AMX, multiplications are so fast that Winograd is unlikely to be quicker.
_HAS_MATRIX_UNIT = bool(torch.cpu.get_capabilities().get("amx_bf16"))
# On AMD's CPUs with bf16, torch's float32 products have half the speed of its convolutions.
_WINOGRAD_DTYPE = getattr(torch, get_fastest_format(CPU))


def to_channels_last(x: Tensor) -> Tensor:
    """Copy a batch of images into the channels-last layout.

    `contiguous` would leave a one-channel image as it is, and the first layers would then run in
    the slow layout.
    """
    return torch.empty_like(x, memory_format=torch.channels_last).copy_(x)


def apply_conv3x3(x: Tensor, kernel: Tensor) -> Tensor:
    """Apply a 3x3 convolution that keeps the image's size."""
    channels = 2 / (1 / kernel.shape[0] + 1 / kernel.shape[1])  # their harmonic mean
    is_large = (
        channels >= _MIN_WINOGRAD_CHANNELS and x.shape[2] * x.shape[3] >= _MIN_WINOGRAD_PIXELS
    )
    can_use_winograd = _can_fuse(x, pool=True) and x.dtype == _WINOGRAD_DTYPE and is_large
    if _HAS_MATRIX_UNIT or not can_use_winograd:
        return F.conv2d(x, kernel, padding=1)
    from trainables.nn.fused.winograd import Winograd

    return Winograd.apply(x, kernel)


def apply_norm_relu(
    x: Tensor, norm: nn.BatchNorm2d, pool: bool = False, frozen: bool = False
) -> Tensor:
    """Apply BatchNorm, ReLU and, if `pool`, a 2x2 max-pool.

    If `frozen`, normalise with the batch's statistics and do not update the running statistics.
    """
    uses_batch_statistics = norm.training or frozen
    if _can_fuse(x, pool) and (uses_batch_statistics or not torch.is_grad_enabled()):
        from trainables.nn.fused.functions import NormRelu

        return NormRelu.apply(x, norm.weight, norm.bias, norm, pool, frozen)
    x = F.batch_norm(x, None, None, norm.weight, norm.bias, training=True) if frozen else norm(x)
    # ReLU commutes with the maximum, and after pooling it runs on a quarter of the pixels.
    return F.relu(F.max_pool2d(x, 2)) if pool else F.relu(x, inplace=True)


def apply_max_pool(x: Tensor) -> Tensor:
    """Apply a 2x2 max-pool."""
    if not _can_fuse(x, pool=True):
        return F.max_pool2d(x, 2)
    from trainables.nn.fused.functions import MaxPool

    return MaxPool.apply(x)


def _can_fuse(x: Tensor, pool: bool) -> bool:
    """Return whether the fused loops support `x`. With `pool`, its sides must be even."""
    return (
        not torch.compiler.is_compiling()
        and x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.bfloat16)
        and not (pool and (x.shape[2] % 2 or x.shape[3] % 2))
    )
