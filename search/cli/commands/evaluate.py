"""`medsweep evaluate`: scores the models that `predict` would use, on labelled scans."""

from pathlib import Path

from search.operations.evaluate import evaluate_models
from search.sweep.confirmation_record import TEST_TABLE
from search.terminal.console import format_count, format_path, print_line
from search.terminal.display import Display
from search.terminal.score_table import print_scores


def run_evaluate(
    directory: Path,
    data_directory: Path | None,
    output_directory: Path,
    *,
    trial_number: int | None,
    keep_results: bool,
    address: str | None,
    gpus_per_trial: float | None,
) -> None:
    with Display() as display:
        result = evaluate_models(
            directory,
            data_directory,
            output_directory,
            display,
            trial_number=trial_number,
            keep_results=keep_results,
            address=address,
            gpus_per_trial=gpus_per_trial,
        )
    print_scores(result.layout)
    scans, scores_path = format_count(result.scan_count, "scan"), format_path(result.scores_path)
    print_line(f"{scans} scored: {scores_path}, and {TEST_TABLE}.csv, .md and .tex beside it")
