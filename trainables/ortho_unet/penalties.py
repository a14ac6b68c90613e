"""Penalties on filters that are not orthogonal. kernel: (filters, channels, 3, 3).

Each is the Frobenius norm of a residual R, averaged over the layers. All layers go through one
autograd function with an analytic gradient, which takes under half of autograd's operations.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from trainables.ortho_unet.orthogonality import as_rows
from trainables.ortho_unet.products import compute_gram_residual, multiply_batches


class Penalty(Protocol):
    """A measure of how far a kernel is from orthogonal: the norm of a residual R."""

    def compute_residual(self, kernel: Tensor) -> Tensor:
        """Return R."""

    def compute_gradient(self, kernel: Tensor, residual: Tensor) -> Tensor:
        """Return the gradient of ||R||^2 / 2 with respect to `kernel`, linear in `residual`."""


class SoftPenalty:
    """||W W^T - I||_F, with the smaller Gram matrix (after Bansal et al. 2018)."""

    def compute_residual(self, kernel: Tensor) -> Tensor:
        w = as_rows(kernel)
        return compute_gram_residual(w if len(w) <= w.shape[1] else w.T)

    def compute_gradient(self, kernel: Tensor, residual: Tensor) -> Tensor:
        w = as_rows(kernel)
        pair = (residual, w) if len(w) <= w.shape[1] else (w, residual)
        rows = torch.addmm(w, *pair, beta=0, alpha=2)  # R is symmetric, so one product suffices
        return rows.view(len(w), 3, 3, -1).permute(0, 3, 1, 2)


class ConvPenalty:
    """||conv(K, K, padding 2) - I0||_F, on the side with fewer channels (Wang et al. 2020).

    By Parseval's theorem it is the root mean square of ||K_f K_f^H - I||_F over the 25 frequencies
    of a 5x5 grid, of which twelve mirror twelve others. For K_f = A + iB, the real part of that
    matrix is symmetric and the imaginary part antisymmetric. So their sum has the same norm, and is
    the one real product P X^T - I, with P = [A + B, B - A] and X = [A, B].
    """

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._bases = {
            kind: _build_fourier_basis().to(device, kind) for kind in (dtype, torch.bfloat16)
        }

    def compute_residual(self, kernel: Tensor) -> Tensor:
        p, x = self._compute_spectra(kernel).chunk(2)
        return multiply_batches(p, x.mT, _get_negative_identities(p.shape[1], p.device, p.dtype))

    def compute_gradient(self, kernel: Tensor, residual: Tensor) -> Tensor:
        by_x_and_p = torch.cat([residual.mT, residual]) @ self._compute_spectra(kernel)
        n, basis = by_x_and_p.shape[1], self._bases[kernel.dtype].roll(26, dims=0)  # X first
        taps = torch.bmm(basis.T.expand(n, -1, -1), by_x_and_p.transpose(0, 1).reshape(n, 52, -1))
        gradient = taps.view(n, 3, 3, -1).permute(0, 3, 1, 2)
        return gradient if len(kernel) <= kernel.shape[1] else gradient.transpose(0, 1)

    def _compute_spectra(self, kernel: Tensor) -> Tensor:
        """Return P at the 13 frequencies, and then X: (26, fewer channels, 2 x the others)."""
        if len(kernel) > kernel.shape[1]:
            kernel = kernel.transpose(0, 1)
        n, basis = len(kernel), self._bases[kernel.dtype]
        taps = kernel.permute(0, 2, 3, 1).reshape(n, 9, -1)
        return torch.bmm(basis.expand(n, -1, -1), taps).view(n, 26, -1).transpose(0, 1)


def compute_mean_penalty(penalty: Penalty, kernels: Sequence[Tensor], bf16: bool = False) -> Tensor:
    """Return the mean of `penalty` over `kernels`, in float32.

    If `bf16`, the matrix products of its gradient run in bfloat16.
    """
    return _MeanPenalty.apply(penalty, bf16, *kernels)


class _MeanPenalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, penalty: Penalty, bf16: bool, *kernels: Tensor) -> Tensor:
        ctx.penalty, ctx.bf16 = penalty, bf16
        ctx.residuals = [*map(penalty.compute_residual, kernels)]
        norms = torch.stack(torch._foreach_norm(ctx.residuals))
        ctx.save_for_backward(norms, *kernels)
        return norms.mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        norms, *kernels = ctx.saved_tensors
        scales = grad / len(norms) / norms.clamp(min=1e-12)  # at the optimum R is 0, as is this
        if ctx.bf16:
            rounded = [torch.empty_like(kernel, dtype=torch.bfloat16) for kernel in kernels]
            torch._foreach_copy_(rounded, kernels)
            kernels = rounded
        gradients = [
            ctx.penalty.compute_gradient(
                k, torch.mul(r, scale, out=torch.empty_like(r, dtype=k.dtype))
            )
            for k, r, scale in zip(kernels, ctx.residuals, scales, strict=True)
        ]
        return None, None, *gradients


def _compute_frequency_weights() -> Tensor:
    """Return the square root of each frequency's fraction of the 25: (13, 1, 1)."""
    return (torch.tensor([1.0] + [2.0] * 12, dtype=torch.float64) / 25).sqrt()[:, None, None]


def _build_fourier_basis() -> Tensor:
    """Return the map from the nine taps to P, which carries the weights, and to X: (52, 9)."""
    frequencies = torch.cartesian_prod(torch.arange(-2, 3), torch.arange(-2, 3))[12:]
    taps = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    angles = -2 * math.pi / 5 * (frequencies @ taps.T).double()
    a, b = angles.cos(), angles.sin()
    p = _compute_frequency_weights() * torch.stack([a + b, b - a], dim=1)
    x = torch.stack([a, b], dim=1)
    return torch.cat([p, x]).view(52, 9)


@cache
def _get_negative_identities(n: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return (-_compute_frequency_weights() * torch.eye(n)).to(device, dtype, non_blocking=True)
