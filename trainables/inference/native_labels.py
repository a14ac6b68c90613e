"""Converts a network's logits to labels on the scan's native pixel grid."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from trainables.data.resampling import Grids


def to_native_labels(planes: Iterable[Tensor], grids: Grids) -> np.ndarray:
    """Convert each slice's (classes, h, w) logits to uint8 labels on the native grid.

    Pixels outside the field of view of the logits get 0. `planes` is consumed one slice at a time,
    so the logits of a whole volume are never in memory.
    """
    labels = []
    for logits in planes:
        row_matrix, column_matrix = _get_resampling_matrices(grids, logits.device)
        labels.append(
            (row_matrix @ logits.softmax(dim=0) @ column_matrix.T).max(dim=0).indices.byte()
        )
    return torch.stack(labels).cpu().numpy()


@lru_cache(maxsize=128)
def _get_resampling_matrices(grids: Grids, device: torch.device) -> list[Tensor]:
    return [
        torch.from_numpy(m).to(device, non_blocking=True) for m in grids.compute_native_matrices()
    ]
