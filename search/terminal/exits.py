"""Maps the result, exception or signal that ends a command to an exit status."""

import contextlib
import io
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from search.errors import SweepError, UsageError
from search.interruption import catch_signals, get_received_signal
from search.subprocesses import speed_up_imports

FAILED, BAD_INPUT, TIMEOUT = 1, 2, 75


def get_signal_status() -> int | None:
    """Return 128 plus the number of the signal that stopped the command, or None."""
    number = get_received_signal()
    return 128 + number if number else None


def run_and_exit(command: Callable[[], int | None]) -> NoReturn:
    """Run `command`, and exit without interpreter shutdown, in which Ray can take seconds."""
    # Imported here, after `run_app` has ensured that a user's analysis.py cannot shadow ours.
    from analysis.mlflow_store.offline import OFFLINE_ENVIRONMENT

    speed_up_imports()
    os.environ |= OFFLINE_ENVIRONMENT  # before a trainable or a command imports MLflow
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a character of a name
        sys.stdout.reconfigure(errors="replace")
    catch_signals()
    status = run_with_exit_status(command)
    from search.backend.ray_tune.reaper import run_cleanup

    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    run_cleanup()
    os._exit(status)


def run_with_exit_status(command: Callable[[], int | None]) -> int:
    """Run `command` and return its exit status. An exception is printed, not raised."""
    try:
        return command() or 0
    except BaseException as error:
        # A library may have wrapped `Interrupted` in another exception.
        return get_signal_status() or _report_error(error)


def _report_error(error: BaseException) -> int:
    """Print `error`, with a traceback only if it is unexpected, and return the exit status."""
    from search.sweep.storage import StorageError
    from spaces.errors import SpaceError
    from trainables.errors import InputError

    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else FAILED
    if isinstance(error, UsageError | SpaceError | InputError | SweepError):
        sys.stderr.write(f"Error: {error}\n")
        return FAILED if isinstance(error, SweepError) else BAD_INPUT
    if isinstance(error, StorageError):
        sys.stderr.write(f"Error: {error}. Keys for S3 are read from the AWS_ variables.\n")
        return FAILED
    if isinstance(error, OSError) and error.filename:
        sys.stderr.write(f"Error: {error.filename}: {error.strerror}.\n")
        return BAD_INPUT
    traceback.print_exception(error)
    return FAILED
