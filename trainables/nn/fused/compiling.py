"""Compiles loops with Numba, for images stored as float32, or as bf16 bits in int16."""

import types
from collections.abc import Callable
from functools import wraps
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32, ndarray, uint32

Loop = Callable[..., Any]

# Numba would also spread each array expression over threads, which only slows the compiler.
_OTHER_PARALLELISM = "comprehension", "reduction", "inplace_binop", "setitem", "numpy", "fusion"


def compile_loop(loop: Loop, **options: Any) -> Loop:
    """Compile `loop` when it is first called, and cache the result on disk if possible."""
    try:
        return numba.njit(loop, cache=True, fastmath={"contract"}, **options)
    except RuntimeError:  # no cache directory is writable, as in some containers
        return numba.njit(loop, fastmath={"contract"}, **options)


def on_torch_threads(loop: Loop) -> Loop:
    """Compile a loop whose `prange` runs on as many threads as torch uses.

    A trial with one core gets a serial version, which compiles in a third of the time.
    """
    loop_copy = types.FunctionType(loop.__code__, loop.__globals__)
    loop_copy.__qualname__ = f"{loop.__qualname__}_parallel"  # Numba's cache is keyed by this name
    serial = compile_loop(loop)
    parallel = compile_loop(loop_copy, parallel=dict.fromkeys(_OTHER_PARALLELISM, False))

    @wraps(loop)
    def run(*arguments: Any) -> Any:
        thread_count = torch.get_num_threads()
        if thread_count == 1:
            return serial(*arguments)
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        # Numba's start resets OpenMP, which torch shares.
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        return parallel(*arguments)

    return run


def as_array(x: torch.Tensor) -> ndarray:
    """Return a view of a tensor that the loops can read and write."""
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy()


def as_rows(x: torch.Tensor) -> ndarray:
    """Return images as (batch, rows, columns x channels), a view if they are channels-last.

    This makes the inner loops long enough to fill the CPU's SIMD registers for any channel count.
    """
    array = as_array(x.contiguous(memory_format=torch.channels_last))
    return array.transpose(0, 2, 3, 1).reshape(x.shape[0], x.shape[2], -1)


def decode_pixel(stored: Any) -> Any:
    """Return a stored element of an image as float32. Only callable from a compiled loop."""


def encode_pixel(value: Any, like: ndarray) -> Any:
    """Convert float32 `value` to the element type of `like`. Only callable from a compiled loop."""


@overload(decode_pixel)
def _select_decoder(stored):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if stored == numba.float32:
        return lambda stored: stored
    return lambda stored: uint32(uint32(stored) << 16).view(float32)


@overload(encode_pixel)
def _select_encoder(value, like):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    def to_nearest_even(value, like):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        bits = float32(value).view(uint32)
        return np.int16(uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    return (lambda value, like: value) if like.dtype == numba.float32 else to_nearest_even
