"""`medsweep status`: a sweep's ranking and progress, also while it runs."""

import json
import math
from collections import Counter
from functools import partial
from pathlib import Path

from search.selection.labels import format_label, format_trial_name
from search.selection.outdated_verdict import describe_outdated_verdict
from search.selection.ranking import rank_trials
from search.selection.recommendation import get_recommendation
from search.sweep.confirmation_record import read_confirmation
from search.sweep.cost import compute_spent_cost
from search.sweep.directory import is_running, read_manifest
from search.sweep.study import read_summaries
from search.terminal.console import print_line, print_raw
from search.terminal.summary import print_summary


def print_status(directory: Path) -> None:
    """Print the ranking, the unfinished trials, the verdict and the recommendation."""
    manifest = read_manifest(directory)
    trials, space = read_summaries(directory, manifest), manifest.space
    heading = [manifest.name]
    if space.sampler != "grid":
        heading.append(f"{space.sampler} search" + (f" for {space.trials}" if space.trials else ""))
    heading.append("running" if is_running(directory) else "not running")
    print_line(f"{directory}: {', '.join(heading)}", "bold")
    print_summary(manifest, trials)
    for trial in trials:
        if trial.state == "unfinished" and trial.started:
            progress = f"{trial.epochs} of {trial.spec.fidelity.epochs} epochs"
            print_line(f"Trial {trial.number} has {progress}  {format_trial_name(manifest, trial)}")
    if confirmation := read_confirmation(directory):
        if outdated := describe_outdated_verdict(manifest, trials, confirmation):
            print_line(outdated, "yellow")
        else:
            print_line(confirmation.sentence)
    if recommendation := get_recommendation(directory, manifest, trials):
        label = format_label(manifest, recommendation.trial) or "the only configuration"
        print_line(f"Recommended: {label}")


def print_json(directory: Path) -> None:
    """Print the sweep's progress and its recommended configuration as JSON."""
    manifest = read_manifest(directory)
    trials, best = read_summaries(directory, manifest), None
    verdict = message = None
    if confirmation := read_confirmation(directory):
        outdated = describe_outdated_verdict(manifest, trials, confirmation)
        verdict = "outdated" if outdated else confirmation.verdict
        message = outdated or confirmation.sentence
    if recommendation := get_recommendation(directory, manifest, trials):
        configuration = recommendation.trial.configuration
        entry = next((e for e in rank_trials(manifest, trials) if e.id == configuration.id), None)
        score = entry.compute_mean(manifest.metric) if entry else math.nan
        best = {
            "params": {
                name: _replace_non_finite(value) for name, value in configuration.params.items()
            },
            "variant": configuration.variant or None,
            "baseline": configuration.id == manifest.baseline,
            "metric": manifest.metric,
            "score": _replace_non_finite(score),
            "trials": [replicate.trial for replicate in entry.replicates] if entry else [],
            "verdict": verdict,
        }
    status = {
        "name": manifest.name,
        "running": is_running(directory),
        "synthetic": manifest.synthetic,
        "trials": Counter(trial.state for trial in trials),
        "budget": manifest.space.budget,
        "spent": round(math.fsum(map(partial(compute_spent_cost, manifest), trials)), 6),
        "best": best,
        "verdict_sentence": message,
    }
    print_raw(json.dumps(status, indent=1))


def _replace_non_finite(value: object) -> object:
    """Return None for an infinite or NaN `value`, which JSON cannot represent, else `value`."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
