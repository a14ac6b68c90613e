"""The segmentation losses, in float32. Pixels marked IGNORED count in neither."""

import torch
from torch import Tensor

from trainables.data.slices import IGNORED


def compute_segmentation_losses(
    logits: Tensor, masks: Tensor, first_class: int
) -> tuple[Tensor, Tensor]:
    """Return cross-entropy, and 1 - the batch's soft Dice for the classes from `first_class` on.

    logits: (batch, classes, h, w). masks: (batch, h, w).
    """
    classes = torch.arange(logits.shape[1], device=logits.device, dtype=masks.dtype)
    truth = (masks[:, None] == classes[:, None, None]).to(logits.dtype)
    valid = (masks != IGNORED)[:, None].to(logits.dtype)
    log_p = logits.log_softmax(dim=1)
    cross_entropy = -(truth * log_p).sum() / valid.sum().clamp(min=1)
    p = log_p.exp() * valid
    overlap, predicted, present = (t.sum(dim=(0, 2, 3)) for t in (p * truth, p, truth))
    dice = (2 * overlap + 1) / (predicted + present + 1)
    return cross_entropy, 1 - dice[first_class:].mean()
