"""Scores the models that `predict` would use, on labelled scans."""

from dataclasses import dataclass
from pathlib import Path

from search.confirmation.external import (
    score_predictions,
    score_with_evaluate_hook,
    uses_evaluate_hook,
)
from search.confirmation.prior_use import check_prior_use, record_test_use
from search.confirmation.score_table import TestedConfiguration, build_score_table
from search.confirmation.sweep_test_scans import index_test_scans
from search.driver.run import try_writing_report
from search.driver.trained_models import ChosenModel, Ensemble, choose_model
from search.errors import UsageError
from search.events import Listener, Notice, ProgressUpdated
from search.operations import launch as launch_module
from search.operations.predict import SCORES_FILE, emit_model_description, reject_existing_paths
from search.options import Options
from search.outputs.score_formats import Layout, build_layout, list_table_files, write_table
from search.selection.labels import format_label
from search.sweep.confirmation_record import TEST_TABLE
from search.sweep.directory import REPORT
from search.sweep.study import read_trials
from trainables.files import encode_csv, write_atomically
from trainables.inference.external_data import check_labels, inspect_external_scans

SLICES_FILE = "slices.csv"
_PROGRESS_TITLE = "Reading scans"


@dataclass(frozen=True)
class EvaluateResult:
    layout: Layout  # the table of scores
    scan_count: int
    scores_path: Path  # a CSV file with the scores of each scan


def evaluate_models(
    directory: Path,
    data_directory: Path | None,
    output_directory: Path,
    emit: Listener,
    *,
    trial_number: int | None = None,
    keep_results: bool = False,
    address: str | None = None,
    gpus_per_trial: float | None = None,
) -> EvaluateResult:
    """Score the scans in `data_directory`, or the sweep's test patients if it is None.

    `trial_number` and `keep_results` select the models as in `predict_scans`. `address` and
    `gpus_per_trial` configure the Ray workers as in `Options`. If the scans include test patients,
    the sweep in `directory` records a test-set evaluation.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise UsageError(f"{output_directory} is a file. Pass a directory as --out.")
    scores_path, slices_path = output_directory / SCORES_FILE, output_directory / SLICES_FILE
    reject_existing_paths(
        [scores_path, slices_path, *list_table_files(output_directory / TEST_TABLE)]
    )
    chosen = choose_model(directory, trial_number, keep_results)
    if chosen.manifest.confirms:
        raise UsageError(f"{directory} holds the reruns of a sweep. Evaluate {directory.parent}.")
    uses_predictions = not uses_evaluate_hook(chosen.plan)
    ensemble = chosen.read_ensemble() if uses_predictions else chosen.read_single_model()
    reader = ensemble.reader
    emit_model_description(chosen, ensemble, emit)
    label_warnings = check_labels(reader, data_directory) if data_directory else []

    def emit_progress(done_count: int, total_count: int | None) -> None:
        emit(ProgressUpdated(_PROGRESS_TITLE, done_count, total_count))

    emit_progress(0, None)
    if data_directory:
        index = inspect_external_scans(reader, data_directory, emit_progress)
    else:
        index = index_test_scans(directory, chosen.plan, emit_progress)
    prior_use = check_prior_use(directory, chosen.manifest, ensemble, index)
    for warning in [*label_warnings, *index.list_warnings(), *prior_use.warnings]:
        emit(Notice(warning, warning=True))

    options = Options(address=address, gpus_per_trial=gpus_per_trial)
    with launch_module.open_launch(options, emit, with_mlflow=False) as launch:
        launch.backend.check()
        score_scans = score_predictions if uses_predictions else score_with_evaluate_hook
        measures, metrics = score_scans(chosen, ensemble, index, launch)
    output_directory.mkdir(parents=True, exist_ok=True)
    if prior_use.has_test_patients:  # before any score is shown or saved
        _record_evaluation(directory, chosen, ensemble, emit)
    manifest, configuration = chosen.manifest, chosen.trial.configuration.id
    is_baseline = configuration == manifest.baseline
    tested = TestedConfiguration(
        configuration, format_label(manifest, chosen.trial), is_baseline, [metrics]
    )
    table = build_score_table([tested], {scan.patient: scan.group for scan in index.scans})
    layout = build_layout(table, 1, manifest.synthetic)
    write_atomically(scores_path, encode_csv(measures.scans))
    if measures.slices:
        write_atomically(slices_path, encode_csv(measures.slices))
    write_table(output_directory / TEST_TABLE, table, layout)
    return EvaluateResult(layout, len(index.scans), scores_path)


def _record_evaluation(
    directory: Path, chosen: ChosenModel, ensemble: Ensemble, emit: Listener
) -> None:
    """Record a test-set evaluation, warn of it, and update the sweep's report."""
    use_count = record_test_use(directory, chosen, ensemble)
    times = "1 time" if use_count == 1 else f"{use_count:,} times"
    text = f"These scans include the sweep's test patients, who have now been scored {times}."
    emit(Notice(text, warning=True))
    if (directory / REPORT).exists():  # it lists every test-set evaluation
        try_writing_report(directory, chosen.manifest, read_trials(directory), emit)
