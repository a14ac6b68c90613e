"""The commands that train: `launch`, `resume` and `confirm`. Each returns its exit status."""

import sys
from pathlib import Path
from typing import Any

from search.operations.launch import resume_sweep, run_confirmation, run_space
from search.options import Options
from search.redaction import redact_uri
from search.terminal.conclusion import print_verdict, report_exit_status, report_outcome
from search.terminal.display import Display
from spaces.loader import SpaceFile


def run_launch(
    space_file: SpaceFile,
    output_directory: Path | None,
    warm_start_directory: Path | None,
    dry_run: bool,
    options: Options,
) -> int:
    with Display() as display:
        outcome = run_space(
            space_file,
            options,
            display,
            output_directory=output_directory,
            warm_start_directory=warm_start_directory,
            dry_run=dry_run,
        )
    return report_outcome(outcome, _get_command_line()) if outcome else 0


def run_resume(directory: Path, overrides: dict[str, Any], dry_run: bool, options: Options) -> int:
    with Display() as display:
        outcome = resume_sweep(directory, overrides, options, display, dry_run=dry_run)
    return report_outcome(outcome, _get_command_line()) if outcome else 0


def run_confirm(
    directory: Path,
    candidate_count: int,
    seed_count: int,
    epochs: int | None,
    data_directory: Path | None,
    options: Options,
) -> int:
    with Display() as display:
        result = run_confirmation(
            directory,
            options,
            display,
            candidate_count=candidate_count,
            seed_count=seed_count,
            epochs=epochs,
            data_directory=data_directory,
        )
    if result.confirmation:
        print_verdict(directory, result.confirmation)
    return report_exit_status(result.reruns, _get_command_line())


def _get_command_line() -> list[str]:
    """Return this process's command line, without the credentials of any URI."""
    script = Path(sys.argv[0]).name
    program = ["python", "-m", "search.launch"] if script == "launch.py" else [script]
    return [*program, *(redact_uri(arg) if "://" in arg else arg for arg in sys.argv[1:])]
