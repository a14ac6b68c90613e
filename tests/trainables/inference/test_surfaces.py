import math

import numpy as np
import pytest

from trainables.inference.surfaces import compute_surface_scores


def find_surface_points(mask, spacing):
    inside = set(map(tuple, np.argwhere(mask)))
    steps = [*np.eye(3, dtype=int), *-np.eye(3, dtype=int)]
    return [
        np.multiply(v, spacing) for v in inside if any(tuple(v + s) not in inside for s in steps)
    ]


def test_surface_scores_match_reference_definition():
    masks, spacing = np.random.default_rng(0).random((2, 4, 7, 7)) < 0.8, (3.0, 1.5, 0.7)
    masks[1, :, 4:] = False
    first, second = (find_surface_points(mask, spacing) for mask in masks)
    forward_distances = [min(math.dist(a, b) for b in second) for a in first]
    backward_distances = [min(math.dist(a, b) for a in first) for b in second]
    hd95 = max(np.percentile(forward_distances, 95), np.percentile(backward_distances, 95))
    surface_dice = np.mean([distance <= 2 for distance in forward_distances + backward_distances])
    assert compute_surface_scores(*masks, spacing) == pytest.approx((hd95, surface_dice))


def test_surface_scores_handle_empty_masks():
    empty, full = np.zeros((2, 3, 4), bool), np.ones((2, 3, 4), bool)
    assert compute_surface_scores(empty, empty, (6, 1, 1)) == (0, 1)
    assert (
        compute_surface_scores(full, empty, (6, 1, 1))
        == compute_surface_scores(empty, full, (6, 1, 1))
        == (13, 0)
    )
