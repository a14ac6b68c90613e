"""`medsweep repair`: removes corrupt lines from a sweep's journal."""

from pathlib import Path

from search.sweep import journal
from search.sweep.directory import lock_directory, read_manifest
from search.sweep.study import STUDY_NAME, get_study_directions, read_trials
from search.terminal.console import format_count, format_path, print_line


def repair_sweep(directory: Path) -> None:
    study_directions = [
        int(direction) for direction in get_study_directions(read_manifest(directory).objective)
    ]
    with lock_directory(directory):
        removed_count = journal.repair_journal(
            directory / journal.JOURNAL, STUDY_NAME, study_directions
        )
    if not removed_count:
        print_line("The study has no damaged line.")
        return
    ended_count = sum(trial.state != "unfinished" for trial in read_trials(directory))
    lines, trials = (
        format_count(removed_count, "damaged line"),
        format_count(ended_count, "finished trial"),
    )
    print_line(f"Removed {lines}, and kept {trials}.")
    print_line(f"The old file is {format_path(directory / journal.DAMAGED_COPY)}.")
    print_line(f"`medsweep resume {format_path(directory)}` trains what was lost.")
