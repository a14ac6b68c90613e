"""The driver's handle on the process that mirrors the study into MLflow."""

import contextlib
import json
import math
import os
import subprocess
import threading
import time
from pathlib import Path

from analysis.mlflow_store.offline import OFFLINE_ENVIRONMENT
from search.events import Listener, Notice, WaitingForMlflow
from search.subprocesses import start_module

_PROGRESS_INTERVAL_SECONDS = 3


class MirrorProcess:
    """Starts the mirror process, which is idle until `start_mirroring` names a sweep.

    Create it early, so that it imports MLflow while the driver reads the space and the scans. If it
    is created before Ray starts, it also outlives a killed driver, long enough to close the runs.
    """

    def __init__(self) -> None:
        environment = os.environ | OFFLINE_ENVIRONMENT
        self._process = start_module(
            "search.tracking.mirror", stdout=subprocess.PIPE, env=environment
        )
        self.error: str | None = None  # the mirror's current MLflow error
        self._progress: WaitingForMlflow | None = None

    def start_mirroring(self, directory: Path, uri: str, emit: Listener) -> None:
        """Start mirroring the sweep in `directory` to `uri`. `emit` gets errors and progress."""
        self._emit = emit
        print(json.dumps([str(directory), uri]), file=self._process.stdin, flush=True)
        self._listener = threading.Thread(target=self._read_messages, daemon=True)
        self._listener.start()

    def finish(self) -> None:
        """Ask for a last pass, which also marks the unfinished runs as stopped."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def wait(self, deadline: float = math.inf) -> bool:
        """Wait for the last pass, at most until `deadline`. Return whether MLflow is up to date."""
        while True:
            try:
                self._process.wait(
                    max(0, min(_PROGRESS_INTERVAL_SECONDS, deadline - time.monotonic()))
                )
            except subprocess.TimeoutExpired:
                if time.monotonic() >= deadline:
                    return False
                if self._progress:
                    self._emit(self._progress)
            else:
                self._listener.join()
                return self._process.returncode == 0

    def __enter__(self) -> "MirrorProcess":
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()

    def _read_messages(self) -> None:
        for line in self._process.stdout or ():
            message = json.loads(line)
            if "sent" in message:
                self._progress = WaitingForMlflow(**message)
                continue
            if message["error"] and not self.error:
                cause = message["error"]
                text = f"MLflow is not taking results ({cause}). They are safe in the sweep."
                self._emit(Notice(text))
            self.error = message["error"]
