"""The perturbation T: blur, noise, crop, two flips and a rotation; seven parameters per image.

Every step is differentiable in its parameters and batched. x: (batch, channels, s, s).
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

PARAM_NAMES = ("blur", "noise", "crop_x", "crop_y", "flip_x", "flip_y", "rotation")
FLIPS = slice(4, 6)
MIN_SIGMA = 0.3  # the gradient vanishes below it


@dataclass(frozen=True)
class Draw:
    """The parameters of T for each image of a batch."""

    params: Tensor  # (batch, 7), in [0, 1]
    # No parameter value disables blur or crop, so (batch,) weights of 0 or 1 do. None: always on.
    blurred: Tensor | None = None
    cropped: Tensor | None = None


def draw_uniform_params(batch_size: int, device: torch.device) -> Draw:
    """Draw each of T's seven parameters uniformly from [0, 1], for `batch_size` images."""
    return Draw(torch.rand(batch_size, len(PARAM_NAMES), device=device))


def draw_simclr_params(batch_size: int, device: torch.device) -> Draw:
    """Draw parameters that apply each transformation with probability 0.5, as in SimCLR.

    Flip weights are exactly 0 or 1.
    """
    params = torch.rand(batch_size, len(PARAM_NAMES), device=device)
    blurred, noised, cropped, flip_x, flip_y, rotated = torch.rand(
        6, batch_size, device=device
    ).round()
    params[:, 1] *= noised
    params[:, 4], params[:, 5] = flip_x, flip_y
    params[:, 6] *= rotated
    return Draw(params, blurred, cropped)


@dataclass(frozen=True)
class Perturbation:
    """T: applies a Draw to a batch of images."""

    max_sigma: float
    max_noise: float
    crop_half_width: float

    def __call__(self, x: Tensor, draw: Draw) -> Tensor:
        sigma = MIN_SIGMA + (self.max_sigma - MIN_SIGMA) * draw.params[:, 0]
        x = _select_images(draw.blurred, blur_images(x, sigma, math.ceil(3 * self.max_sigma)), x)
        x = x + self.max_noise * _expand_per_image(draw.params[:, 1]) * torch.randn_like(x)
        return self.apply_geometric(x, draw)

    def apply_geometric(self, x: Tensor, draw: Draw) -> Tensor:
        """Apply only the crop, the flips and the rotation, which are also valid for a mask."""
        _, _, crop_x, crop_y, flip_x, flip_y, rotation = draw.params.unbind(dim=1)
        x = _select_images(draw.cropped, crop_images(x, crop_x, crop_y, self.crop_half_width), x)
        x = torch.lerp(x, x.flip(3), _expand_per_image(flip_x))
        x = torch.lerp(x, x.flip(2), _expand_per_image(flip_y))
        return rotate_images(x, 2 * math.pi * rotation)


def blur_images(x: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Apply a Gaussian blur with zero padding, as two banded matrix products. sigma: (batch,)."""
    side = x.shape[-1]
    taps = torch.arange(-radius, radius + 1, device=x.device, dtype=x.dtype)
    # The clamp keeps the tails out of the denormal range, where some CPUs are very slow.
    kernel = (-0.5 * (taps / sigma[:, None]) ** 2).clamp(min=-30).softmax(dim=1)
    padded = F.pad(kernel, (side - 1 - radius,) * 2)  # (batch, 2 side - 1)
    band = padded.unfold(1, side, 1).flip(1)[:, None]  # (batch, 1, side, side), symmetric
    return band @ x @ band


def crop_images(x: Tensor, centre_x: Tensor, centre_y: Tensor, half_width: float) -> Tensor:
    """Fade out all but a square: x sigmoid(half_width side - max(|dx|, |dy|)).

    The sigmoid is monotonic, so this is the minimum of one sigmoid for each axis.
    """
    side = x.shape[-1]
    pixels = torch.arange(side, device=x.device, dtype=x.dtype) + 0.5
    window_x, window_y = (
        (half_width * side - (pixels - side * centre[:, None]).abs()).clamp(min=-30).sigmoid()
        for centre in (centre_x, centre_y)
    )
    return x * torch.minimum(window_x[:, None, None, :], window_y[:, None, :, None])


def rotate_images(x: Tensor, angle: Tensor) -> Tensor:
    """Rotate anticlockwise about the centre, with bilinear sampling and zero padding.

    angle: (batch,), in radians.
    """
    side = x.shape[-1]
    coordinates = (2 * torch.arange(side, device=x.device, dtype=x.dtype) + 1) / side - 1
    # Complex numbers interleave the two coordinates in memory, as grid_sample requires.
    rotated = torch.complex(angle.cos(), angle.sin())[:, None] * coordinates
    sources = rotated[:, None, :] + 1j * rotated[:, :, None]
    return F.grid_sample(x, torch.view_as_real(sources), align_corners=False)


def _expand_per_image(values: Tensor) -> Tensor:
    """Reshape (batch,) to (batch, 1, 1, 1), so that it broadcasts over the pixels."""
    return values[:, None, None, None]


def _select_images(applied: Tensor | None, transformed: Tensor, x: Tensor) -> Tensor:
    """Return `transformed` for the images whose `applied` is 1 or None, and otherwise `x`."""
    return (
        transformed if applied is None else torch.lerp(x, transformed, _expand_per_image(applied))
    )
