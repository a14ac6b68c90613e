"""Renders slices with their masks outlined, and tiles them into one image."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

_COLOURS = np.array([(230, 80, 60), (70, 190, 110), (70, 140, 240), (240, 200, 60)], np.uint8)
_TILE_SIDE = 192


def draw_outlines(image: np.ndarray, mask: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Return the image enlarged, as RGB, with the inner edge of each label coloured.

    image, mask: (h, w). `window` holds the intensities that are shown as black and as white.
    """
    zoom = max(1, _TILE_SIDE // len(image))
    image, mask = (a.repeat(zoom, 0).repeat(zoom, 1) for a in (image, mask.astype(np.int32)))
    rgb = np.interp(image, window, (0, 255)).astype(np.uint8)[..., None].repeat(3, axis=2)
    neighbours = [np.roll(mask, step, axis) for step in (1, -1) for axis in (0, 1)]
    edge = (mask > 0) & (mask != np.stack(neighbours)).any(axis=0)
    rgb[edge] = _COLOURS[(mask[edge] - 1) % len(_COLOURS)]
    return rgb


def tile_images(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Join `rows` of equally sized images into one image."""
    return np.vstack([np.hstack(row) for row in rows])


def encode_png(image: np.ndarray) -> bytes:
    """Encode a uint8 `image` as PNG."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def select_evenly(indices: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` of `indices`, evenly spaced."""
    count = min(count, len(indices))
    return indices[((np.arange(count) + 0.5) * len(indices) / count).astype(int)]
