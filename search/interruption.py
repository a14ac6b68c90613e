"""Converts a termination signal into an `Interrupted` exception, and records the signal."""

import signal
from types import FrameType

from search.errors import Interrupted

_received_signals: list[int] = []


def catch_signals() -> None:
    """Raise `Interrupted` in the main thread at the first SIGINT, SIGTERM or SIGHUP."""
    signal.signal(signal.SIGINT, _handle_signal)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(number, _handle_signal)


def get_received_signal() -> int | None:
    """Return the number of the first termination signal that was received, or None."""
    return _received_signals[0] if _received_signals else None


def _handle_signal(number: int, frame: FrameType | None) -> None:
    _received_signals.append(number)
    if len(_received_signals) == 1:  # a second exception would abort the graceful shutdown
        raise Interrupted
