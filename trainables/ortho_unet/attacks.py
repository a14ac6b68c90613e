"""Adversarial attacks bounded in the maximum norm, and clamped to the image's value range."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]
Limits = tuple[float, float]


def run_fgsm(loss: Loss, x: Tensor, epsilon: float, limits: Limits) -> Tensor:
    """Return `x` after one step along the sign of the gradient of `loss` (Goodfellow et al. 2015).

    `epsilon` is a fraction of the value range `limits`.
    """
    return (x + epsilon * (limits[1] - limits[0]) * _compute_gradient_sign(loss, x)).clamp(*limits)


def run_pgd(loss: Loss, x: Tensor, epsilon: float, limits: Limits, steps: int) -> Tensor:
    """Return `x` after projected gradient ascent on `loss` from a random start (Madry et al. 2018).

    `epsilon` is a fraction of the value range `limits`. Together the `steps` can cross the whole
    ball.
    """
    radius = epsilon * (limits[1] - limits[0])
    low, high = (x - radius).clamp(*limits), (x + radius).clamp(*limits)
    attacked = torch.lerp(low, high, torch.rand_like(x))
    for _ in range(steps):
        attacked = (attacked + 2.5 * radius / steps * _compute_gradient_sign(loss, attacked)).clamp(
            low, high
        )
    return attacked


def _compute_gradient_sign(loss: Loss, x: Tensor) -> Tensor:
    """Return the sign of the loss's gradient at `x`."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(x), x)[0].sign()
