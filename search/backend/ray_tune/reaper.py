"""Kills the processes that a launch started and removes its scratch directory, however it ends.

Ray's agents outlive a killed driver. So every process of a launch inherits a marker environment
variable, and a small reaper process waits for the driver to exit and then kills those that have it.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from search.subprocesses import start_module

_MARKER_VARIABLE = "MEDSWEEP_SCRATCH"
# Ray puts sockets in the scratch directory. A socket path has at most 107 bytes; Ray adds up to 70.
_MAX_PARENT_LENGTH = 19

_reapers: dict[str, subprocess.Popen[str]] = {}  # by scratch directory


def start_reaper() -> Path:
    """Start the reaper, mark all later subprocesses, and return a private scratch directory."""
    parent = os.path.abspath(os.environ.get("RAY_TMPDIR", "/tmp"))  # noqa: PTH100
    scratch = short_path = tempfile.mkdtemp(prefix="medsweep-", dir=parent)
    if len(os.fsencode(parent)) > _MAX_PARENT_LENGTH:
        short_path = f"/tmp/{Path(scratch).name}"
        Path(short_path).symlink_to(scratch)
    _reapers[short_path] = start_module(__name__, short_path, stdout=subprocess.DEVNULL)
    # Without SPT_NOENV, the agents overwrite their environment with their process title.
    os.environ |= {_MARKER_VARIABLE: short_path, "SPT_NOENV": "1"}
    return Path(short_path)


def run_cleanup() -> None:
    """Clean up immediately, so that no process or scratch file remains when the command returns."""
    for scratch, reaper in _reapers.items():
        _clean_up_launch(scratch)
        reaper.kill()
        reaper.wait()


def _clean_up_launch(scratch: str) -> None:
    import psutil

    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:  # a dying process may yet start another
        marked = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if (
                    process.pid != os.getpid()
                    and process.environ().get(_MARKER_VARIABLE) == scratch
                ):
                    marked.append(process)
                    process.kill()
        if not marked:
            break
        time.sleep(0.05)
    shutil.rmtree(Path(scratch).resolve(), ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(scratch).unlink()  # if it was a link


if __name__ == "__main__":
    sys.stdin.read()
    _clean_up_launch(sys.argv[1])
