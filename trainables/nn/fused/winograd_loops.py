"""The transforms of Winograd's F(2x2, 3x3), as in Lavin and Gray (2016).

Images are (batch, rows, columns x channels). Tiles are (4, 4, rows of tiles, tiles, channels), and
cover the rows of tiles from `first_row` on, counted through the whole batch.
"""

import numpy as np
from numba import prange
from numpy import float32, ndarray, uint64

from trainables.nn.fused.compiling import decode_pixel, encode_pixel, on_torch_threads


@on_torch_threads
def to_tiles(x: ndarray, first_row: int, tiles: ndarray) -> None:
    """Write B^T d B for the 4x4 patch d around each 2x2 block of x, with zeros outside."""
    width, step, rows_per_image = uint64(x.shape[2]), uint64(tiles.shape[4]), x.shape[1] // 2
    zero_row = np.zeros(x.shape[2], x.dtype)
    for r in prange(tiles.shape[2]):
        n, top = (first_row + int(r)) // rows_per_image, 2 * ((first_row + int(r)) % rows_per_image)
        above = x[n, top - 1] if top else zero_row
        below = x[n, top + 2] if top + 2 < x.shape[1] else zero_row
        rows = np.zeros((4, x.shape[2] + 2 * tiles.shape[4]), float32)
        for i in range(width):
            a, b, c, d = (
                decode_pixel(above[i]),
                decode_pixel(x[n, top, i]),
                decode_pixel(x[n, top + 1, i]),
                decode_pixel(below[i]),
            )
            rows[0, step + i], rows[1, step + i] = a - c, b + c
            rows[2, step + i], rows[3, step + i] = c - b, b - d
        for k in range(4):
            for j in range(tiles.shape[3]):
                for i in range(step):
                    left = uint64(2 * j) * step + i
                    a, b = rows[k, left], rows[k, left + step]
                    c, d = rows[k, left + step + step], rows[k, left + step + step + step]
                    tiles[k, 0, r, j, i], tiles[k, 1, r, j, i] = (
                        encode_pixel(a - c, x),
                        encode_pixel(b + c, x),
                    )
                    tiles[k, 2, r, j, i], tiles[k, 3, r, j, i] = (
                        encode_pixel(c - b, x),
                        encode_pixel(b - d, x),
                    )


@on_torch_threads
def from_tiles(y: ndarray, first_row: int, tiles: ndarray) -> None:
    """Write A^T m A for each tile m to its 2x2 block of y."""
    step, rows_per_image = uint64(tiles.shape[4]), y.shape[1] // 2
    for r in prange(tiles.shape[2]):
        n, top = (first_row + int(r)) // rows_per_image, 2 * ((first_row + int(r)) % rows_per_image)
        rows = np.empty((4, y.shape[2]), float32)
        for k in range(4):
            for j in range(tiles.shape[3]):
                for i in range(step):
                    a, b = decode_pixel(tiles[k, 0, r, j, i]), decode_pixel(tiles[k, 1, r, j, i])
                    c, d = decode_pixel(tiles[k, 2, r, j, i]), decode_pixel(tiles[k, 3, r, j, i])
                    left = uint64(2 * j) * step + i
                    rows[k, left], rows[k, left + step] = a + b + c, b - c - d
        for i in range(y.shape[2]):
            a, b, c, d = rows[0, i], rows[1, i], rows[2, i], rows[3, i]
            y[n, top, i], y[n, top + 1, i] = encode_pixel(a + b + c, y), encode_pixel(b - c - d, y)


@on_torch_threads
def expand_to_tiles(y: ndarray, first_row: int, tiles: ndarray) -> None:
    """Write A b A^T for each 2x2 block b of y. This is the transpose of `from_tiles`."""
    step, rows_per_image = uint64(tiles.shape[4]), y.shape[1] // 2
    for r in prange(tiles.shape[2]):
        n, top = (first_row + int(r)) // rows_per_image, 2 * ((first_row + int(r)) % rows_per_image)
        rows = np.empty((4, y.shape[2]), float32)
        for i in range(y.shape[2]):
            a, b = decode_pixel(y[n, top, i]), decode_pixel(y[n, top + 1, i])
            rows[0, i], rows[1, i], rows[2, i], rows[3, i] = a, a + b, a - b, -b
        for k in range(4):
            for j in range(tiles.shape[3]):
                for i in range(step):
                    left = uint64(2 * j) * step + i
                    a, b = rows[k, left], rows[k, left + step]
                    tiles[k, 0, r, j, i], tiles[k, 1, r, j, i] = (
                        encode_pixel(a, y),
                        encode_pixel(a + b, y),
                    )
                    tiles[k, 2, r, j, i], tiles[k, 3, r, j, i] = (
                        encode_pixel(a - b, y),
                        encode_pixel(-b, y),
                    )


@on_torch_threads
def transform_kernel(kernel: ndarray, tiles: ndarray) -> None:
    """Write G g G^T for each filter g. kernel: (filters, 3, 3, channels). tiles: (4, 4, f, c)."""
    half = float32(0.5)
    for f in prange(kernel.shape[0]):
        rows = np.empty((4, 3, kernel.shape[3]), float32)
        for j in range(3):
            for i in range(kernel.shape[3]):
                a, b, c = kernel[f, 0, j, i], kernel[f, 1, j, i], kernel[f, 2, j, i]
                rows[0, j, i], rows[1, j, i] = a, half * (a + b + c)
                rows[2, j, i], rows[3, j, i] = half * (a - b + c), c
        for k in range(4):
            for i in range(kernel.shape[3]):
                a, b, c = rows[k, 0, i], rows[k, 1, i], rows[k, 2, i]
                tiles[k, 0, f, i], tiles[k, 3, f, i] = (
                    encode_pixel(a, tiles),
                    encode_pixel(c, tiles),
                )
                tiles[k, 1, f, i] = encode_pixel(half * (a + b + c), tiles)
                tiles[k, 2, f, i] = encode_pixel(half * (a - b + c), tiles)


@on_torch_threads
def add_rotated_kernel(kernel: ndarray, tiles: ndarray) -> None:
    """Add G^T u G for each tile u to its filter, rotated by 180 degrees. Shapes are as above."""
    half = float32(0.5)
    for f in prange(kernel.shape[0]):
        rows = np.empty((4, 3, kernel.shape[3]), float32)
        for k in range(4):
            for i in range(kernel.shape[3]):
                a, b = decode_pixel(tiles[k, 0, f, i]), half * decode_pixel(tiles[k, 1, f, i])
                c, d = half * decode_pixel(tiles[k, 2, f, i]), decode_pixel(tiles[k, 3, f, i])
                rows[k, 2, i], rows[k, 1, i], rows[k, 0, i] = a + b + c, b - c, b + c + d
        for j in range(3):
            for i in range(kernel.shape[3]):
                a, b, c, d = (
                    rows[0, j, i],
                    half * rows[1, j, i],
                    half * rows[2, j, i],
                    rows[3, j, i],
                )
                kernel[f, 2, j, i] += a + b + c
                kernel[f, 1, j, i] += b - c
                kernel[f, 0, j, i] += b + c + d
