"""A layer's filters: unconstrained, or exactly orthogonal. kernel: (filters, channels, 3, 3)."""

from typing import Any

import torch
from torch import Tensor, nn

from trainables.ortho_unet.products import multiply_matrices


def as_rows(kernel: Tensor) -> Tensor:
    """Return the kernel as (filters, 9 channels), which is a view if it is channels-last."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


class FreeFilters(nn.Module):
    """Ordinary filters, with no constraint. Calling the module returns the kernel."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Conv2d(in_channels, out_channels, 3, bias=False).weight

    def forward(self) -> Tensor:
        return self.weight


class _TallFilters(nn.Module):
    """Filters stored as a tall matrix, whose orthonormal columns make the smaller Gram matrix I."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.inputs, self.outputs = in_channels, out_channels
        shape = sorted((out_channels, 9 * in_channels), reverse=True)
        self.tall = nn.Parameter(nn.init.orthogonal_(torch.empty(shape)))

    def to_kernel(self, tall: Tensor) -> Tensor:
        rows = tall if self.outputs > 9 * self.inputs else tall.T
        return rows.contiguous().view(self.outputs, 3, 3, self.inputs).permute(0, 3, 1, 2)


class CayleyFilters(_TallFilters):
    """Orthogonal filters, as the Cayley transform of an unconstrained matrix."""

    def forward(self) -> Tensor:
        return self.to_kernel(apply_cayley_transform(self.tall))


class StiefelFilters(_TallFilters):
    """Filters that a Riemannian optimiser keeps orthogonal (Vorontsov et al. 2017)."""

    def forward(self) -> Tensor:
        return self.to_kernel(self.tall)


def apply_cayley_transform(tall: Tensor) -> Tensor:
    """Return [(I + A)^-1 (I - A); -2 V (I + A)^-1], with A = U - U^T + V^T V and tall = [U; V].

    Trockman and Kolter 2021.
    """
    return _Cayley.apply(tall)


class _Cayley(torch.autograd.Function):
    """The Cayley transform, with an analytic gradient that takes half of autograd's operations.

    With S = (I + A)^-1, the result is [2 S - I; -2 V S].
    """

    @staticmethod
    def forward(ctx: Any, tall: Tensor) -> Tensor:
        n = tall.shape[1]
        u, v = tall[:n], tall[n:]
        a = multiply_matrices(v.T, v, u - u.T)
        a.diagonal().add_(1)
        # Unlike inv, inv_ex does not synchronise with the device. I + A is never singular.
        s = torch.linalg.inv_ex(a).inverse
        q = tall.new_empty(n, len(tall)).T  # in the layout of a kernel
        torch.mul(s, 2, out=q[:n]).diagonal().sub_(1)
        multiply_matrices(v, s, alpha=-2, out=q[n:])
        ctx.save_for_backward(v, s)
        return q

    @staticmethod
    def backward(ctx: Any, dq: Tensor) -> Tensor:
        (v, s), n = ctx.saved_tensors, dq.shape[1]
        half_ds = multiply_matrices(v.T, dq[n:], dq[:n], alpha=-1)
        da = multiply_matrices(s.T, multiply_matrices(half_ds, s.T), alpha=-2)
        dtall = dq.new_empty(dq.shape)
        torch.sub(da, da.T, out=dtall[:n])
        multiply_matrices(v, da + da.T, multiply_matrices(dq[n:], s.T, alpha=-2), out=dtall[n:])
        return dtall
