"""Random rotation, zoom, shift and contrast, for a whole batch on its device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trainables.data.slices import IGNORED
from trainables.ortho_unet.config import UNetConfig


def augment_batch(x: Tensor, masks: Tensor, config: UNetConfig) -> tuple[Tensor, Tensor]:
    """Transform each image and its mask at random. Pixels from outside the image become IGNORED.

    x: (batch, channels, h, w). masks: (batch, h, w).
    """
    height, width = x.shape[2:]
    rotation, zoom, shift_x, shift_y, contrast = (
        2 * torch.rand(5, len(x), 1, 1, device=x.device) - 1
    )
    angle, scale = math.radians(config.max_rotation) * rotation, (1 + config.max_zoom) ** zoom
    cos, sin = scale * angle.cos(), scale * angle.sin()
    ys, xs = (torch.arange(n, device=x.device) + 0.5 - n / 2 for n in (height, width))
    source_x = (cos * xs - sin * ys[:, None]) / width + config.max_shift * shift_x
    source_y = (sin * xs + cos * ys[:, None]) / height + config.max_shift * shift_y
    grid = 2 * torch.stack([source_x, source_y], dim=3)
    x = F.grid_sample(x, grid, align_corners=False) * (1 + config.max_contrast) ** contrast[:, None]
    transformed_masks = F.grid_sample(
        masks[:, None].float() - IGNORED, grid, "nearest", align_corners=False
    )
    return x, (transformed_masks[:, 0] + IGNORED).to(masks.dtype)
