"""A standard UNet with 18 3x3 convolutions: 8 down, 2 in the bottleneck and 8 up."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.nn.layers import apply_conv3x3, apply_max_pool, apply_norm_relu, to_channels_last

DEPTH = 4
BOTTLENECK = slice(2 * DEPTH, 2 * DEPTH + 2)


class UpConvolution(nn.ConvTranspose2d):
    """A 2x2 transposed convolution with stride 2.

    Its outputs do not overlap, so it is computed as one matrix product, in half the time.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 2, stride=2)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        assert self.bias is not None
        weight = self.weight.permute(2, 3, 1, 0).flatten(0, 2)  # (2 x 2 x outputs, inputs)
        y = F.linear(x.permute(0, 2, 3, 1), weight, self.bias.repeat(4))
        y = y.unflatten(3, (2, 2, -1)).transpose(2, 3)  # (batch, h, 2, w, 2, outputs)
        return y.reshape(x.shape[0], 2 * x.shape[2], 2 * x.shape[3], -1).permute(0, 3, 1, 2)


class UNet(nn.Module):
    """The network. `filters(in_channels, out_channels)` builds the module for a layer's kernel."""

    def __init__(
        self, channels: int, classes: int, width: int, filters: Callable[[int, int], nn.Module]
    ) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(DEPTH + 1)]
        down, up = list(pairwise([channels, *widths])), list(pairwise(widths[::-1]))
        layers = []
        for in_channels, out_channels in down + up:
            layers += [(in_channels, out_channels), (out_channels, out_channels)]
        self.filters = nn.ModuleList(
            filters(in_channels, out_channels) for in_channels, out_channels in layers
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(out_channels) for _, out_channels in layers)
        self.ups = nn.ModuleList(UpConvolution(i, o) for i, o in up)
        self.head = nn.Conv2d(width, classes, 1)

    def compute_kernels(self) -> list[Tensor]:
        """Return the 18 kernels in float32, from input to output. Call it outside autocast."""
        return [filters() for filters in self.filters]

    def forward(self, x: Tensor, kernels: Sequence[Tensor]) -> Tensor:
        """Map (batch, channels, h, w) to float32 logits, (batch, classes, h, w).

        `kernels` is the result of `compute_kernels`. The caller passes it, so that one computation
        serves both the network and its penalty, or every batch of an evaluation.
        """
        layers: Any = zip(kernels, self.norms, strict=True)

        def apply_block(x: Tensor) -> Tensor:
            for kernel, norm in (next(layers), next(layers)):
                x = apply_norm_relu(apply_conv3x3(x, kernel), norm)
            return x

        x, skips = to_channels_last(x), []
        for _ in range(DEPTH):
            skips.append(apply_block(x))
            x = apply_max_pool(skips[-1])
        x = apply_block(x)
        for up in self.ups:
            x = apply_block(torch.cat([skips.pop(), up(x)], dim=1))
        # A softmax over a few classes is slow in the channels-last layout.
        return self.head(x).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


class FrozenUNet(nn.Module):
    """A UNet in evaluation mode, with its kernels computed once. It maps images to logits."""

    def __init__(self, net: UNet) -> None:
        super().__init__()
        self.kernels = nn.ParameterList(kernel.detach() for kernel in net.compute_kernels())
        self.net = copy.deepcopy(net).eval()
        del self.net.filters

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x, list(self.kernels))
