"""The process that synchronizes MLflow with a sweep directory, until its stdin closes.

It only reads the study. So mirroring a running sweep, catching up after an outage and rebuilding a
deleted store are the same operation, and training never waits for any of them.
"""

import contextlib
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from search.redaction import redact_text
from search.subprocesses import speed_up_imports
from search.sweep.directory import read_manifest
from search.sweep.study import StudyReader
from trainables.files import restrict_permissions

_INTERVAL_SECONDS = 1.0  # between passes
_RETRY_DELAYS_SECONDS = (1, 2, 4, 8)  # before each retry of the last pass
# Errors of a store that is up but overloaded, after which the last pass is retried.
_BUSY_PATTERN = re.compile(
    r"\b(429|50[234])\b|REQUEST_LIMIT|TEMPORARILY_UNAVAILABLE|database is locked"
)


class Mirror:
    """Copies a sweep to MLflow in passes. `notify` receives progress and each change of `error`."""

    def __init__(self, directory: Path, uri: str, notify: Callable[[dict[str, Any]], None]) -> None:
        self.directory, self.uri, self.notify = directory, uri, notify
        self.manifest = read_manifest(directory)
        self.error: str | None = None
        self._study = StudyReader(directory, self.manifest)
        self._writer: Any = None

    def run(self, closed: threading.Event) -> None:
        """Run passes until `closed` is set, then a last pass, which is retried if the store is
        busy.
        """
        while not closed.is_set():
            self.make_pass(last=False)
            closed.wait(_INTERVAL_SECONDS if self._writer else 3 * _INTERVAL_SECONDS)
        error = self.make_pass(last=True)
        for delay in _RETRY_DELAYS_SECONDS:
            if not _BUSY_PATTERN.search(error):
                break
            time.sleep(delay)
            self._writer = None
            error = self.make_pass(last=True)

    def make_pass(self, last: bool) -> str:
        """Send what MLflow lacks, and return the error message, or "" on success.

        If `last`, unfinished runs are marked as stopped.
        """
        from search.tracking.writer import RunWriter

        try:
            self._writer = self._writer or RunWriter(self.uri, self.directory, self.manifest)
            self._writer.write_all(
                self._study.list_trials(), stopped=last, progress=self._report_progress
            )
            error = self._writer.partial_failure
        except Exception as failure:
            self._writer, error = None, failure
        text = " ".join(redact_text(str(error) or repr(error), self.uri).split()) if error else ""
        error_summary = text[:300] or None
        if error_summary != self.error:
            self.error = error_summary
            self.notify({"error": error_summary})
        return text

    def _report_progress(self, sent: int, total: int) -> None:
        self.notify({"sent": sent, "total": total})


def main() -> int:
    speed_up_imports()
    driver_pipe, sys.stdout = sys.stdout, sys.stderr
    import search.tracking.writer  # noqa: F401  (now, while the driver is busy with the scans)

    request = sys.stdin.readline()
    if not request:
        return 0
    directory, uri = json.loads(request)
    os.chdir(directory)  # MLflow creates directories in the working directory
    closed = threading.Event()

    def wait_for_driver() -> None:
        sys.stdin.read()
        closed.set()

    def send_message(message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # the driver may be dead
            print(json.dumps(message), file=driver_pipe, flush=True)

    threading.Thread(target=wait_for_driver, daemon=True).start()
    with FileLock(
        Path(directory, "mirror.lock")
    ):  # a killed launch's mirror may not have ended yet
        mirror = Mirror(Path(directory), uri, send_message)
        mirror.run(closed)
    return 1 if mirror.error else 0


if __name__ == "__main__":
    with restrict_permissions():
        os._exit(main())
