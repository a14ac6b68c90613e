"""HD95 and surface Dice, in millimetres, as MONAI defines them.

A mask's surface is its voxels that have a face on a voxel outside it, or on the scan's edge.
Distances run between voxel centres.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

SURFACE_TOLERANCE_MM = 2.0  # mm, of surface Dice
_ROUNDING_MM = 1e-4  # mm. Headers hold float32, in which five steps of 0.4 mm exceed 2 mm.


class SurfaceScores(NamedTuple):
    hd95: float  # the larger of the two directions' 95th percentiles
    surface_dice: float  # the fraction of both surfaces within the tolerance of the other


def compute_surface_scores(
    truth: np.ndarray, predicted: np.ndarray, spacing: Sequence[float]
) -> SurfaceScores:
    """Compare two boolean masks of (slices, rows, columns), with `spacing` in that order.

    Two empty masks agree fully. If only one is empty, HD95 is the scan's diagonal, so that a missed
    structure never scores better than a badly segmented one. A scan of one slice is measured in 2D.
    """
    if len(truth) == 1:
        truth, predicted, spacing = truth[0], predicted[0], spacing[1:]
    if not (truth.any() or predicted.any()):
        return SurfaceScores(0.0, 1.0)
    if not (truth.any() and predicted.any()):
        return SurfaceScores(math.hypot(*np.multiply(truth.shape, spacing)), 0.0)
    [box] = ndimage.find_objects((truth | predicted).astype(np.uint8))
    true_points, predicted_points = (
        _find_surface_voxels(mask[box]) * np.array(spacing, float) for mask in (truth, predicted)
    )
    directions = (
        KDTree(predicted_points).query(true_points)[0],
        KDTree(true_points).query(predicted_points)[0],
    )
    hd95 = max(np.percentile(distances, 95) for distances in directions)
    is_near = np.concatenate(directions) <= SURFACE_TOLERANCE_MM + _ROUNDING_MM
    return SurfaceScores(float(hd95), float(is_near.mean()))


def _find_surface_voxels(mask: np.ndarray) -> np.ndarray:
    """Return the indices of the surface's voxels: (voxels, axes)."""
    return np.argwhere(mask & ~ndimage.binary_erosion(mask))
