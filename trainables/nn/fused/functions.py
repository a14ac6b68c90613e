"""BatchNorm, ReLU and max-pooling as autograd functions. They return channels-last tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainables.nn.fused import loops
from trainables.nn.fused.compiling import as_rows


class NormRelu(torch.autograd.Function):
    """BatchNorm, ReLU and an optional max-pool. Its gradient assumes the batch's statistics."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, pool: bool, frozen: bool
    ) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        mean, variance = _compute_statistics(x, norm, frozen)
        std = np.sqrt(variance + norm.eps)
        scale = weight.numpy() / std
        shift = bias.numpy() - scale * mean
        # The activation is monotonic, so pooling can run first and leave a quarter of the pixels.
        pooled, indices = _pool_with_indices(x, np.where(scale < 0, -1, 1)) if pool else (x, None)
        y = _allocate_like(pooled)
        loops.apply_affine_relu(as_rows(pooled), scale, shift, as_rows(y))
        ctx.save_for_backward(x, pooled)
        ctx.arrays = indices, scale, shift, mean, std
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, pooled), (indices, scale, shift, mean, std) = ctx.saved_tensors, ctx.arrays
        arguments, dx = (as_rows(pooled), as_rows(dy), scale, shift), _allocate_like(pooled)
        totals = np.zeros((len(x), 2, len(mean)))
        loops.sum_gradients(*arguments, mean, totals)
        dbias, products = totals.sum(axis=0)
        # The gradient that reaches a pixel through the batch's mean and variance is linear in it.
        coefficient = -scale * x.shape[1] / x.numel()
        slope = coefficient * products / std**2
        line = np.array([slope, coefficient * dbias - slope * mean])
        loops.compute_input_gradient(
            *arguments, line if indices is None else np.zeros_like(line), as_rows(dx)
        )
        if indices is not None:
            dx = _compute_pool_gradient(x, indices, dx, line)
        dweight, dbias = (torch.from_numpy(d.astype(np.float32)) for d in (products / std, dbias))
        return dx, dweight, dbias, None, None, None


class MaxPool(torch.autograd.Function):
    """A 2x2 max-pool."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        y, ctx.indices = _pool_with_indices(x, np.ones(x.shape[1]))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        [x] = ctx.saved_tensors
        return _compute_pool_gradient(x, ctx.indices, dy, np.zeros((2, x.shape[1])))


def _compute_statistics(x: Tensor, norm: Any, frozen: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance to normalise with. In training, update the running ones."""
    running = norm.running_mean.numpy(), norm.running_var.numpy()
    if not (norm.training or frozen):
        return running[0].astype(float), running[1].astype(float)
    mean, variance = loops.compute_moments(as_rows(x), x[0, :, 0, 0].double().numpy())
    if frozen:
        return mean, variance
    pixel_count = x.numel() // norm.num_features
    norm.num_batches_tracked.add_(1)
    # With no momentum, the running statistics are the unweighted mean over all batches.
    momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for old, new in zip(running, (mean, variance * pixel_count / (pixel_count - 1)), strict=True):
        old += momentum * (new - old)
    return mean, variance


def _pool_with_indices(x: Tensor, sign: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Return the pixel of each 2x2 window where sign * x is greatest, and its index, 0-3."""
    pooled = _allocate_like(x[:, :, ::2, ::2])
    rows = as_rows(pooled)
    indices = np.empty(rows.shape, np.uint8)
    loops.pool_windows(as_rows(x), sign.astype(np.float32), rows, indices)
    return pooled, indices


def _compute_pool_gradient(
    x: Tensor, indices: np.ndarray, dpooled: Tensor, line: np.ndarray
) -> Tensor:
    """Return the gradient of x: `dpooled` at the pooled pixels, plus line[0] x + line[1]."""
    dx = _allocate_like(x)
    loops.compute_pool_gradient(
        as_rows(x), indices, as_rows(dpooled), *line.astype(np.float32), as_rows(dx)
    )
    return dx


def _allocate_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)
