"""A 3x3 convolution with 16 multiplications for each 2x2 block of pixels, in place of 36.

Each of the 16 is a matrix product over channels. In bf16 it has twice the rounding error of a
direct convolution.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainables.nn.fused import winograd_loops as loops
from trainables.nn.fused.compiling import as_array, as_rows

# A chunk of the batch has about this many tiles for each thread. Fewer would make many small matrix
# products, and more would not stay in the cache.
_TILES = 1024
# Rotating a filter by 180 degrees swaps the first and last rows and columns of its tile.
_ROTATED_TILE_INDICES = [4 * row + column for row in (3, 1, 2, 0) for column in (3, 1, 2, 0)]


class Winograd(torch.autograd.Function):
    """conv2d(x, kernel, padding=1) for even sides. The kernel is float32, and x may be bf16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        x, filter_count = x.contiguous(memory_format=torch.channels_last), len(kernel)
        u = x.new_empty(4, 4, *kernel.shape[:2])
        loops.transform_kernel(kernel.permute(0, 2, 3, 1).contiguous().numpy(), as_array(u))
        u, y = u.flatten(0, 1), _allocate_images(x, filter_count)
        for chunk in _split_tile_rows(x):
            _write_tiles(y, chunk, _compute_tiles(loops.to_tiles, x, chunk) @ u.mT)
        ctx.save_for_backward(x, u)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return both gradients from one transform of dy: dx convolves it with u rotated."""
        (x, u), (needs_dx, needs_dkernel) = ctx.saved_tensors, ctx.needs_input_grad
        dy, rotated = dy.contiguous(memory_format=torch.channels_last), u[_ROTATED_TILE_INDICES]
        dx = _allocate_images(x, x.shape[1]) if needs_dx else None
        dkernel = torch.zeros(u.shape[1], 3, 3, u.shape[2]) if needs_dkernel else None
        for chunk in _split_tile_rows(x):
            v = _compute_tiles(loops.to_tiles, dy, chunk)
            if dx is not None:
                _write_tiles(dx, chunk, v @ rotated)
            if dkernel is not None:
                du = v.mT @ _compute_tiles(loops.expand_to_tiles, x, chunk)
                loops.add_rotated_kernel(dkernel.numpy(), as_array(du.unflatten(0, (4, 4))))
        return dx, None if dkernel is None else dkernel.permute(0, 3, 1, 2)


def _split_tile_rows(x: Tensor) -> Iterator[range]:
    """Split the batch's rows of tiles into chunks of nearly equal size."""
    row_count, column_count = len(x) * x.shape[2] // 2, x.shape[3] // 2
    chunk_count = max(1, round(row_count * column_count / (_TILES * torch.get_num_threads())))
    chunk_size = math.ceil(row_count / chunk_count)
    return (
        range(first, min(first + chunk_size, row_count))
        for first in range(0, row_count, chunk_size)
    )


def _compute_tiles(transform: Callable[..., None], x: Tensor, chunk: range) -> Tensor:
    """Return the rows `chunk` of the images `x` after `transform`: (16, tiles, channels)."""
    tiles = x.new_empty(4, 4, len(chunk), x.shape[3] // 2, x.shape[1])
    transform(as_rows(x), chunk.start, as_array(tiles))
    return tiles.view(16, -1, x.shape[1])


def _write_tiles(y: Tensor, chunk: range, tiles: Tensor) -> None:
    loops.from_tiles(
        as_rows(y), chunk.start, as_array(tiles.view(4, 4, len(chunk), -1, y.shape[1]))
    )


def _allocate_images(x: Tensor, channels: int) -> Tensor:
    return x.new_empty(len(x), *x.shape[2:], channels).permute(0, 3, 1, 2)
