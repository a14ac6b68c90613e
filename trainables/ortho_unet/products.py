"""Matrix products, with the fastest implementation for each device. They carry no gradient."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

# Counted in one matrix product; with fewer, the copy for oneDNN costs too much.
_MIN_ONEDNN_MULTIPLICATIONS = 2**22
_BAND_ROWS = 64  # rows of a Gram matrix that are computed at a time


def multiply_matrices(
    a: Tensor, b: Tensor, add: Tensor | None = None, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """Return add + alpha a b. On AMD's CPUs, torch's BLAS has half the speed of oneDNN."""
    out = a.new_empty(len(a), b.shape[1]) if out is None else out
    if not _should_use_onednn(a, b):
        beta = int(add is not None)
        return torch.addmm(out if add is None else add, a, b, beta=beta, alpha=alpha, out=out)
    ab = F.linear(a.contiguous().to_mkldnn(), b.T).to_dense()
    if add is None:
        return torch.mul(ab, alpha, out=out)
    return torch.add(add, ab, alpha=alpha, out=out)


def multiply_batches(a: Tensor, b: Tensor, add: Tensor) -> Tensor:
    """Return add + a b for each matrix of a batch."""
    if not _should_use_onednn(a[0], b[0]):
        return torch.baddbmm(add, a, b)
    return torch.stack([multiply_matrices(*operands) for operands in zip(a, b, add, strict=True)])


def compute_gram_residual(w: Tensor) -> Tensor:
    """Return W W^T - I. On a CPU it computes the bands from the diagonal on, and mirrors them."""
    n = len(w)
    if not w.is_cpu or n <= _BAND_ROWS:
        return multiply_matrices(w, w.T, get_negative_identity(n, w.device, w.dtype))
    g = w.new_empty(n, n)
    for start in range(0, n, _BAND_ROWS):
        rows = slice(start, start + _BAND_ROWS)
        band = multiply_matrices(w[rows], w[start:].T)
        g[rows, start:], g[start + _BAND_ROWS :, rows] = band, band[:, _BAND_ROWS:].T
    g.diagonal().sub_(1)
    return g


@cache
def get_negative_identity(n: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return -torch.eye(n, device=device, dtype=dtype)


def _should_use_onednn(a: Tensor, b: Tensor) -> bool:
    is_large = a.numel() * b.shape[1] >= _MIN_ONEDNN_MULTIPLICATIONS
    return (
        is_large and a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    )
