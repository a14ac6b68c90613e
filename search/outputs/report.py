"""Writes `report.html`, from the sweep directory alone."""

import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from analysis.report import ReportConclusion, ReportContent, render_report
from analysis.results import Results
from analysis.sections import Section
from search.errors import UsageError
from search.outputs.confirmable import find_cannot_confirm_reason
from search.outputs.frames import build_results
from search.outputs.paths import PathShortener
from search.outputs.range_edges import describe_range_edges
from search.outputs.report_settings import build_settings_table, describe_search
from search.outputs.report_verdict import list_test_uses, make_verdict
from search.outputs.screening import build_screening_sections
from search.selection.labels import get_trial_params
from search.selection.recommendation import find_best_trial, get_recommendation
from search.sweep.confirmation_record import read_confirmation
from search.sweep.cost import count_remaining_trials
from search.sweep.directory import CODE, REPORT
from search.sweep.manifest import Manifest
from search.sweep.trial import Trial
from trainables.files import write_atomically


def write_report(
    directory: Path, manifest: Manifest, trials: Sequence[Trial], with_scans: bool = False
) -> Path:
    """Write the report into the sweep `directory`, and return its path.

    Images of real scans are included only if `with_scans` is true.
    """
    shorten_paths = PathShortener(
        value for trial in trials for value in get_trial_params(manifest, trial).values()
    )
    results = build_results(directory, manifest, trials)
    texts = results.trials.select_dtypes(exclude=["number", "bool"])
    results = replace(results, trials=results.trials.assign(**texts.map(shorten_paths)))
    best = image_trial = verdict = None
    if recommendation := get_recommendation(directory, manifest, trials):
        best = recommendation.trial.configuration
        image_trial = find_best_trial(manifest, trials, best.id)
    if confirmation := read_confirmation(directory):
        verdict = make_verdict(directory, manifest, trials, confirmation, shorten_paths)
    content = ReportContent(
        description=shorten_paths(describe_search(directory, manifest)),
        settings=shorten_paths(build_settings_table(directory, manifest, trials)),
        remaining_trial_count=count_remaining_trials(manifest, trials),
        search_sections=build_screening_sections(manifest, trials),
        method_sections=_import_method_sections(directory, manifest),
        best_trial=image_trial.number if image_trial else None,
        with_scans=with_scans,
    )
    conclusion = ReportConclusion(
        recommended=best.id if best else None,
        verdict=verdict,
        cannot_confirm=shorten_paths(find_cannot_confirm_reason(manifest, trials)),
        test_uses=shorten_paths(list_test_uses(directory, confirmation)),
        edge_messages=describe_range_edges(manifest, best) if best else [],
    )
    page = render_report(results, content, conclusion)
    write_atomically(directory / REPORT, page.encode())
    return directory / REPORT


def _import_method_sections(
    directory: Path, manifest: Manifest
) -> Callable[[Results], Iterable[Section]] | None:
    """Import the function that the trainable's `report_sections` names, or return None."""
    reference = manifest.reporting.sections
    if reference is None:
        return None
    if manifest.code:  # a user's function is in the directory of their trainable
        trainable_directory = Path(manifest.space.trainable).parent
        sys.path += map(str, (trainable_directory, manifest.space_folder, directory / CODE))
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"report_sections = {reference} cannot be imported: {error}.") from None
