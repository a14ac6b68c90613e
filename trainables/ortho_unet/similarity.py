"""Cosine similarities between the distinct filters of each layer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainables.ortho_unet.network import BOTTLENECK
from trainables.ortho_unet.orthogonality import as_rows

_BIN_COUNT = 201  # an odd number, so that one is centred on 0


def compute_cosines(kernel: Tensor) -> Tensor:
    """Return the cosine of each pair of distinct filters."""
    rows = F.normalize(as_rows(kernel.detach()), dim=1)
    row_indices, column_indices = torch.triu_indices(
        len(rows), len(rows), offset=1, device=rows.device
    )
    return (rows @ rows.T)[row_indices, column_indices]


def compute_similarity_metrics(kernels: Sequence[Tensor]) -> dict[str, float]:
    """Return statistics of the cosines: for each layer, for the bottleneck, and over layers.

    The mean over layers leaves out the first, whose filters outnumber its inputs.
    """
    layers = [compute_cosines(kernel) for kernel in kernels]
    statistics = torch.stack([_compute_statistics(layer) for layer in layers])
    groups = {
        "": statistics[1:].mean(dim=0),
        "bottleneck_": _compute_statistics(torch.cat(layers[BOTTLENECK])),
    }
    groups |= {f"layer_{number:02}_": row for number, row in enumerate(statistics, start=1)}
    return {
        f"similarity/{group}{name}": value
        for group, row in zip(groups, torch.stack([*groups.values()]).tolist(), strict=True)
        for name, value in zip(("mean", "std", "abs_mean"), row, strict=True)
    }


def compute_histograms(kernels: Sequence[Tensor], stage: str) -> list[dict[str, Any]]:
    """Return a histogram of each layer's cosines, with a row for each bin that is not empty.

    The rows hold `fan_in` because the cosines of random filters have a std of 1 / sqrt(fan_in).
    """
    return [
        {
            "stage": stage,
            "layer": number,
            "fan_in": kernel[0].numel(),
            "cosine": (index - _BIN_COUNT // 2) / 100,
            "count": int(count),
        }
        for number, kernel in enumerate(kernels, start=1)
        for index, count in enumerate(
            compute_cosines(kernel).histc(_BIN_COUNT, -1.005, 1.005).tolist()
        )
        if count
    ]


def _compute_statistics(values: Tensor) -> Tensor:
    return torch.stack([values.mean(), values.std(correction=0), values.abs().mean()])
