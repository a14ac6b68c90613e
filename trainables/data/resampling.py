"""Resampling between a scan's native grid and the training grid, which share their centre."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

IGNORED = 255  # in a mask: a pixel that counts in no loss and no score


@dataclass(frozen=True)
class Grids:
    """The sizes of a scan's native grid and of the training grid, and their alignment."""

    native: tuple[int, int]
    training: tuple[int, int]
    step: tuple[float, float]  # native pixels per training pixel, down and across
    offset: tuple[float, float] = (0, 0)  # of the training grid's centre, in native pixels

    @classmethod
    def from_spacing(
        cls, native: Sequence[int], spacing: Sequence[float], size: int, side: float
    ) -> "Grids":
        """Return grids for training on a square of `size` pixels and `side` mm."""
        (height, width), (down, across) = native, (side / size / mm for mm in spacing)
        return cls((height, width), (size, size), (down, across))

    def expand_to_scan(self) -> "Grids":
        """Return a copy whose training grid is enlarged to cover the whole scan."""
        axes = zip(self.native, self.training, self.step, strict=True)
        height, width = (max(t, math.ceil(n / step - 0.01)) for n, t, step in axes)
        return replace(self, training=(height, width))

    def align_pixels(self) -> "Grids":
        """Return a copy with the pixels aligned, on each axis where both grids have equal spacing.

        A grid that fell between the scan's pixels would blur the image and, as ties go to the
        background, shrink the mask.
        """
        axes = zip(self.native, self.training, self.step, strict=True)
        down, across = ((n - t) % 2 / 2 if abs(step - 1) < 1e-3 else 0.0 for n, t, step in axes)
        return replace(self, offset=(down, across))

    def to_training(self, planes: np.ndarray) -> np.ndarray:
        """Resample (..., native) to float32 (..., training). What lies outside the scan is 0."""
        down, across = map(_compute_weights, self.native, self.training, self.step, self.offset)
        # With another order in memory, as a file's axes may give, BLAS would round differently.
        return down @ np.ascontiguousarray(planes, np.float32) @ across.T

    def resample_labels(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        """Resample `labels`: each training pixel gets the label that covers most of it."""
        max_fraction = self.to_training(labels == 0)
        resampled = np.zeros(max_fraction.shape, np.uint8)
        for label in (*range(1, class_count), IGNORED):
            if (is_label := labels == label).any():
                fraction = self.to_training(is_label)
                resampled[fraction > max_fraction] = label
                np.maximum(max_fraction, fraction, out=max_fraction)
        return resampled

    def compute_native_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `down` and `across`, such that `down @ plane @ across.T` is on the native grid."""
        steps = [1 / step for step in self.step]
        offsets = [-offset * step for offset, step in zip(self.offset, steps, strict=True)]
        down, across = map(_compute_weights, self.training, self.native, steps, offsets)
        return down, across


def _compute_weights(source_size: int, target_size: int, step: float, offset: float) -> np.ndarray:
    """Return (target_size, source_size) linear interpolation weights, with antialiasing."""
    centres = (np.arange(target_size) + 0.5 - target_size / 2) * step + source_size / 2 + offset
    distance = np.abs(centres[:, None] - (np.arange(source_size) + 0.5))
    weights = np.maximum(0, 1 - distance / max(step, 1))
    weights[(centres < 0) | (centres > source_size)] = 0
    return (weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)).astype(np.float32)
