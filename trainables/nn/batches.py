"""The order in which an epoch visits the training slices."""

import math

import torch


def draw_shuffled_batches(slice_count: int, batch_size: int) -> torch.Tensor:
    """Return shuffled indices, (batches, batch), that include every slice.

    The last batch is padded with indices from the first. A short last batch would end each epoch on
    noisy batch statistics, and a batch of one has no negatives for a contrastive loss.
    """
    order = torch.randperm(slice_count)
    padding = order[: -slice_count % min(batch_size, slice_count)]
    return torch.cat([order, padding]).view(math.ceil(slice_count / batch_size), -1)
