"""Removes all but the largest connected component from the classes of a segmentation."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

_CONNECTIVITY = np.ones((3, 3, 3))  # includes corners, since thick slices may be misaligned


def filter_largest_components(labels: np.ndarray, classes: Iterable[int]) -> np.ndarray:
    """Set all but the largest 3D component of each of `classes` to background, in place."""
    for label in classes:
        components, component_count = ndimage.label(labels == label, _CONNECTIVITY)
        if component_count > 1:
            largest = 1 + np.bincount(components.ravel())[1:].argmax()
            labels[(components > 0) & (components != largest)] = 0
    return labels
