"""Threads for reading many scans at once."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from threadpoolctl import threadpool_limits

_PREFETCH_COUNT = 4  # scans


@contextlib.contextmanager
def open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool with a thread per core, up to 16. zlib and numpy release the GIL."""
    with threadpool_limits(1), ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        yield pool


def map_with_prefetch[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for `items` in order, while threads compute the next few."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_PREFETCH_COUNT) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _PREFETCH_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
