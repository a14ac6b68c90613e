"""Prints the estimated effect of each parameter at the end of a launch."""

from collections.abc import Sequence
from pathlib import Path

from search.outputs.range_edges import describe_range_edges
from search.selection.recommendation import get_recommendation
from search.sweep.manifest import Manifest
from search.sweep.trial import Trial
from search.terminal.console import print_line

_MAX_EFFECT_LINES = 12


def print_findings(directory: Path, manifest: Manifest, trials: Sequence[Trial]) -> None:
    """Print each parameter's effect, and the noise between replicates, where they are measured."""
    from analysis import findings  # pandas is slow to import, and `status` needs none
    from search.outputs.frames import build_results

    if recommendation := get_recommendation(directory, manifest, trials):
        for message in describe_range_edges(manifest, recommendation.trial.configuration):
            print_line(message)
    results = build_results(directory, manifest, trials)
    if warning := findings.describe_identical_seeds(results):
        print_line(warning, "yellow")
    if results.effects()["low"].notna().any():
        messages = findings.describe_effects(results)
        print_line(f"\nWhat was learned about {manifest.metric}, with 95% intervals:", "bold")
        for message in messages[:_MAX_EFFECT_LINES]:
            print_line(f"  {message}")
        if len(messages) > _MAX_EFFECT_LINES:
            print_line(f"  The report has {len(messages) - _MAX_EFFECT_LINES} more.")
        for note in filter(
            None, [findings.describe_noise(results), findings.describe_selection_bias(results)]
        ):
            print_line(f"  {note}")
