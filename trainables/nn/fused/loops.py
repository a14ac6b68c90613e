"""The loops of BatchNorm, ReLU and max-pooling, on images in the layout of `as_rows`.

Sums are computed for each image and added in order, so they do not depend on the thread count.
"""

import numpy as np
from numba import prange
from numpy import float32, ndarray, uint64

from trainables.nn.fused.compiling import compile_loop, decode_pixel, encode_pixel, on_torch_threads


@compile_loop
def _tile_channels(vector: ndarray, x: ndarray) -> ndarray:
    """Tile `vector`, which has a value for each channel, to the length of a row of `x`."""
    row = np.empty(x.shape[2], float32)
    for start in range(0, len(row), len(vector)):
        for c in range(len(vector)):
            row[uint64(start + c)] = vector[c]
    return row


@compile_loop
def _accumulate_channels(row: ndarray, totals: ndarray) -> None:
    """Add one image's float32 sums, `row`, to the float64 `totals` of each channel."""
    for start in range(0, len(row), len(totals)):
        for c in range(len(totals)):
            totals[c] += row[uint64(start + c)]


def compute_moments(x: ndarray, reference: ndarray) -> tuple[ndarray, ndarray]:
    """Return each channel's mean and variance.

    `reference` has a value near each mean, which is subtracted first to limit cancellation.
    """
    totals = np.zeros((len(x), 2, len(reference)))
    _sum_deviations(x, reference, totals)
    mean, square = totals.sum(axis=0) * len(reference) / x.size
    return reference + mean, abs(square - mean * mean)


@on_torch_threads
def _sum_deviations(x: ndarray, reference: ndarray, totals: ndarray) -> None:
    centre = _tile_channels(reference, x)
    for n in prange(x.shape[0]):
        sums, squares = np.zeros(x.shape[2], float32), np.zeros(x.shape[2], float32)
        for row in range(x.shape[1]):
            for i in range(x.shape[2]):
                value = decode_pixel(x[n, row, i]) - centre[i]
                sums[i] += value
                squares[i] += value * value
        _accumulate_channels(sums, totals[n, 0])
        _accumulate_channels(squares, totals[n, 1])


@on_torch_threads
def apply_affine_relu(x: ndarray, scale: ndarray, shift: ndarray, y: ndarray) -> None:
    """Write y = relu(scale x + shift)."""
    a, b = _tile_channels(scale, x), _tile_channels(shift, x)
    for n in prange(x.shape[0]):
        for row in range(x.shape[1]):
            for i in range(x.shape[2]):
                value = a[i] * decode_pixel(x[n, row, i]) + b[i]
                y[n, row, i] = encode_pixel(float32(0) if value < 0 else value, y)


@on_torch_threads
def sum_gradients(
    x: ndarray, dy: ndarray, scale: ndarray, shift: ndarray, mean: ndarray, totals: ndarray
) -> None:
    """Sum the gradient that passes the ReLU, and its product with x - mean: (batch, 2, c)."""
    a, b, centre = _tile_channels(scale, x), _tile_channels(shift, x), _tile_channels(mean, x)
    for n in prange(x.shape[0]):
        sums, products = np.zeros(x.shape[2], float32), np.zeros(x.shape[2], float32)
        for row in range(x.shape[1]):
            for i in range(x.shape[2]):
                value, upstream = decode_pixel(x[n, row, i]), decode_pixel(dy[n, row, i])
                upstream = upstream if a[i] * value + b[i] > 0 else float32(0)
                sums[i] += upstream
                products[i] += upstream * (value - centre[i])
        _accumulate_channels(sums, totals[n, 0])
        _accumulate_channels(products, totals[n, 1])


@on_torch_threads
def compute_input_gradient(
    x: ndarray, dy: ndarray, scale: ndarray, shift: ndarray, line: ndarray, dx: ndarray
) -> None:
    """Write to dx the gradient of `apply_affine_relu`, plus line[0] x + line[1]."""
    a, b = _tile_channels(scale, x), _tile_channels(shift, x)
    slope, offset = _tile_channels(line[0], x), _tile_channels(line[1], x)
    for n in prange(x.shape[0]):
        for row in range(x.shape[1]):
            for i in range(x.shape[2]):
                value, upstream = decode_pixel(x[n, row, i]), decode_pixel(dy[n, row, i])
                upstream = upstream if a[i] * value + b[i] > 0 else float32(0)
                dx[n, row, i] = encode_pixel(a[i] * upstream + slope[i] * value + offset[i], dx)


@on_torch_threads
def pool_windows(x: ndarray, sign: ndarray, pooled: ndarray, indices: ndarray) -> None:
    """Write the first pixel of each 2x2 window where sign * x is greatest, and its index, 0-3."""
    step = uint64(len(sign))  # unsigned, or each index would be tested for wrapping around
    for n in prange(x.shape[0]):
        for row in range(pooled.shape[1]):
            for column in range(pooled.shape[2] // len(sign)):
                start = uint64(column) * step
                for c in range(step):
                    left, index = start + start + c, np.uint8(0)
                    best, nan = float32(-np.inf), float32(0)
                    for k in range(4):
                        value = sign[c] * decode_pixel(
                            x[n, 2 * row + k // 2, left + uint64(k % 2) * step]
                        )
                        if value > best:
                            best, index = value, np.uint8(k)
                        nan += value - value  # 0 if all are finite, and cheaper than a test
                    pooled[n, row, start + c] = encode_pixel(sign[c] * best + nan, pooled)
                    indices[n, row, start + c] = index


@on_torch_threads
def compute_pool_gradient(
    x: ndarray, indices: ndarray, dpooled: ndarray, slope: ndarray, offset: ndarray, dx: ndarray
) -> None:
    """Write to dx slope * x + offset, plus each window's gradient at its pooled pixel."""
    step = uint64(len(slope))
    for n in prange(x.shape[0]):
        for row in range(x.shape[1]):
            for column in range(x.shape[2] // len(slope)):
                start, window = uint64(column) * step, uint64(column // 2) * step
                index = np.uint8(2 * (row % 2) + column % 2)
                for c in range(step):
                    dy = decode_pixel(dpooled[n, row // 2, window + c])
                    dy = dy if indices[n, row // 2, window + c] == index else float32(0)
                    value = dy + slope[c] * decode_pixel(x[n, row, start + c]) + offset[c]
                    dx[n, row, start + c] = encode_pixel(value, dx)
