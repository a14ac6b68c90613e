"""Initialises the UNet's first eight layers from the contrastive encoder of the same shape."""

from collections.abc import Mapping
from typing import Any

from trainables.errors import InputError
from trainables.ortho_unet.network import DEPTH, UNet


def load_encoder(net: UNet, weights: Mapping[str, Any]) -> None:
    """Copy each kernel with its BatchNorm, from a contrastive trial's final weights."""
    source = weights.get("nets", {})
    first_kernel = source.get("f.layers.0.conv.weight")
    if first_kernel is None:
        raise InputError("init must be a sweep of the contrastive method.")
    width, channels = net.compute_kernels()[0].shape[:2]
    if first_kernel.shape[:2] != (width, channels):
        raise InputError(
            f"init has width {first_kernel.shape[0]} and {first_kernel.shape[1]} channels, but "
            f"this UNet has width {width} and {channels}. Give both sweeps the same params.width "
            "and channels."
        )
    for index in range(2 * DEPTH):
        layer, norm = f"f.layers.{index}", net.norms[index]
        net.filters[index].load_state_dict({"weight": source[f"{layer}.conv.weight"]})
        norm.load_state_dict({name: source[f"{layer}.norm.{name}"] for name in norm.state_dict()})
