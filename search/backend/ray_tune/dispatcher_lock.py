"""Lets Tune's thread and the main thread share a dispatcher, and lets the main thread stop Tune.

Neither Ray nor Tune reliably returns within seconds of a signal. They need not, because the study
is always consistent. So the main thread stops a launch by acquiring the dispatcher's lock and never
releasing it. Tune's thread blocks at its next call, and ends with the process.
"""

import contextlib
import threading
from collections.abc import Iterator

from search.backend.dispatcher import Dispatcher


class GuardedDispatcher:
    """A dispatcher behind a lock. `done` is set once it has finished, or there is an `error`."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._lock = threading.RLock()
        self.done = threading.Event()
        self.error: Exception | None = None

    @contextlib.contextmanager
    def acquire_for_tune(self) -> Iterator[Dispatcher]:
        """Acquire the lock in Tune's thread, and yield the dispatcher.

        An exception is passed to `fail` and the thread blocks forever, because Tune would attribute
        it to a trial and continue.
        """
        with self._lock:
            try:
                yield self._dispatcher
            except Exception as error:
                self.fail(error)
            else:
                if self._dispatcher.finished:
                    self.done.set()
                return
        threading.Event().wait()

    @contextlib.contextmanager
    def try_acquire(self) -> Iterator[Dispatcher | None]:
        """Yield the dispatcher if the lock can be acquired without blocking, and otherwise None."""
        acquired = self._lock.acquire(blocking=False)
        try:
            yield self._dispatcher if acquired else None
        finally:
            if acquired:
                self._lock.release()

    def fail(self, error: Exception) -> None:
        """End the launch with `error`, from any thread. Does nothing once `done` is set."""
        if not self.done.is_set():
            self.error = error
            self.done.set()

    def close(self) -> None:
        """Acquire the lock permanently, so that Tune's thread blocks at its next call."""
        self._lock.acquire(timeout=3)
