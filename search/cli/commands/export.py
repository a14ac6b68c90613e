"""`medsweep export`: writes one trial's model for use without medsweep."""

from pathlib import Path

from search.operations.export import export_model
from search.terminal.console import format_path, print_line
from search.terminal.display import Display


def run_export(
    directory: Path, output_directory: Path | None, trial_number: int | None, keep_results: bool
) -> None:
    with Display() as display:
        result = export_model(
            directory,
            output_directory,
            display,
            trial_number=trial_number,
            keep_results=keep_results,
        )
    files = ", ".join(sorted(path.name for path in result.output_directory.glob("[!.]*")))
    print_line(f"{result.model_name} is in {format_path(result.output_directory)}: {files}")
    if (size := result.ensemble_size) > 1:
        print_line(
            f"It is one model: the best on validation of the {size} that `predict` averages."
        )
    if result.test_score is not None:
        metric = result.metric.removeprefix("val/")
        print_line(f"Its {metric} on the test patients is {result.test_score:.4g}.")
    print_line(f"To train it again:\n  {result.retrain_command}")
