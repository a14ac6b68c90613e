"""Gathers what the report shows of a confirmation: its verdict, reruns and test scores."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.report import Verdict
from analysis.sections import Section
from search.outputs.paths import PathShortener
from search.outputs.score_formats import build_layout
from search.selection.labels import format_label
from search.selection.outdated_verdict import describe_outdated_verdict
from search.selection.ranking import rank_trials
from search.sweep.confirmation_record import Confirmation, read_test_uses
from search.sweep.directory import find_existing_manifest, get_reruns_directory
from search.sweep.manifest import Manifest
from search.sweep.study import read_summaries
from search.sweep.trial import Trial


def make_verdict(
    directory: Path,
    manifest: Manifest,
    trials: Sequence[Trial],
    confirmation: Confirmation,
    shorten_paths: PathShortener,
) -> Verdict:
    """Return `confirmation` as the report shows it, with `shorten_paths` applied to its text."""
    outdated = describe_outdated_verdict(manifest, trials, confirmation)
    labels = {
        trial.configuration.id: shorten_paths(format_label(manifest, trial)) for trial in trials
    }
    scores = _read_rerun_scores(directory, manifest, confirmation)
    rows = []
    for configuration, (mean, half_width) in scores.items():
        marks = {
            "baseline": configuration == confirmation.against.configuration,
            "chosen": configuration == confirmation.chosen.configuration,
        }
        role = ", ".join(mark for mark, applies in marks.items() if applies)
        rows.append([labels.get(configuration, "the baseline"), mean, half_width, role])
    epochs = confirmation.epochs
    return Verdict(
        message=shorten_paths(outdated or confirmation.sentence),
        reruns=pd.DataFrame(rows, columns=["label", manifest.metric, f"{manifest.metric} ±", ""]),
        candidate_count=max(len(scores) - 1, len(confirmation.contenders)),
        seed_count=len(confirmation.seeds),
        differing_epochs=(epochs, manifest.space.epochs) if epochs else None,
        test_scores=_build_test_sections(confirmation, shorten_paths),
        inconclusive=confirmation.verdict == "no_detectable_difference",
        outdated=outdated is not None,
    )


def _read_rerun_scores(
    directory: Path, manifest: Manifest, confirmation: Confirmation
) -> dict[str, tuple[float | str, float]]:
    """Return each rerun configuration's validation mean and half-width, by id and best first.

    If the reruns have been deleted, only the scores stored in `confirmation` are returned.
    """
    finalists = filter(None, [confirmation.challenger, confirmation.against])
    scores = {finalist.configuration: (finalist.validation, math.nan) for finalist in finalists}
    rerun_directory, diverged = get_reruns_directory(directory, confirmation.epochs), []
    if rerun_manifest := find_existing_manifest(rerun_directory):
        # A later, unfinished confirmation may have requested other seeds.
        rerun_manifest = rerun_manifest.with_changes(
            space=rerun_manifest.space.model_copy(update={"seeds": len(confirmation.seeds)})
        )
        trials = [
            trial
            for trial in read_summaries(rerun_directory, rerun_manifest)
            if trial.spec.seed in rerun_manifest.seeds
        ]
        diverged = [trial.configuration.id for trial in trials if trial.state == "diverged"]
        for entry in rank_trials(rerun_manifest, trials):
            mean, half_width = (
                entry.compute_mean(rerun_manifest.metric),
                entry.compute_half_width(rerun_manifest.metric),
            )
            scores[entry.id] = mean, half_width or math.nan
    best_first = sorted(scores.items(), key=lambda item: -manifest.sign * item[1][0])
    return {**dict(best_first), **dict.fromkeys(diverged, ("diverged", math.nan))}


def _build_test_sections(confirmation: Confirmation, shorten_paths: PathShortener) -> list[Section]:
    """Return the test table as one section for all patients, and one for each group."""
    scores, sections = confirmation.test_table, []
    # A label would make a column too wide for a phone, so the caption has it.
    roles = {"baseline" if score.is_baseline else "chosen": score.label for score in scores}
    notes = [f"{role.title()}: {shorten_paths(label)}." for role, label in roles.items()]
    notes += build_layout(scores, len(confirmation.seeds), synthetic=False).notes
    for group in dict.fromkeys(score.group for score in scores):
        group_scores = [score for score in scores if score.group == group]
        layout = build_layout(group_scores, len(confirmation.seeds), synthetic=False)
        table = pd.DataFrame(layout.rows, columns=["group", "patients", "metric", *roles])
        patient_counts = {score.patients for score in group_scores}
        visible_table = table.drop(
            columns=["group"] if len(patient_counts) > 1 else ["group", "patients"]
        )
        title = f"{group or 'All test patients'} (n = {max(patient_counts)})"
        sections.append(Section(title, " ".join(notes), table=visible_table))
    return sections


def list_test_uses(directory: Path, confirmation: Confirmation | None) -> list[dict[str, Any]]:
    """Return each test-set evaluation, by this sweep or another, oldest first."""
    # This sweep's record also has the runs of `medsweep evaluate`, and interrupted evaluations.
    uses = [use.summarize() for use in read_test_uses(directory)]
    if confirmation:
        uses += [use for use in confirmation.looks if use.sweep]
    return [use.model_dump() for use in sorted(uses, key=lambda use: use.time)]
