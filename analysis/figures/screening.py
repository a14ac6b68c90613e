"""Figures of a search with screening trials, which use fewer epochs or smaller images."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from analysis.figures.style import format_plot_label, get_colour, panels
from analysis.sections import Section

_MIN_PAIRS = 4  # for a rank correlation


def sections(
    metric: str, progress: pd.DataFrame, pairs: Mapping[str, pd.DataFrame]
) -> list[Section]:
    """Return the sections on the best score against compute, and on screening against full scores.

    Args:
        progress: a row for each full training, with the compute `spent` by its end, its `score`,
            and the `best` so far.
        pairs: for each screening fidelity by name, each finalist's `screening` and `full` score.
    """
    correlations = [
        f"{rows['screening'].corr(rows['full'], method='spearman'):.2f} for {name}"
        for name, rows in pairs.items()
        if len(rows) >= _MIN_PAIRS and rows.nunique().min() > 1
    ]
    correlation_note = "There are too few finalists for a rank correlation."
    if correlations:
        correlation_note = (
            f"The rank correlation is {' and '.join(correlations)}. All finalists scored well, so "
            "it tends to be lower than it would be over all configurations."
        )
    return [
        Section(
            "Best score against compute",
            "Each point is a full training. The line is the best score so far, which noise biases "
            "towards better values.",
            figure=plot_best_against_compute(metric, progress),
        ),
        Section(
            "How well screening predicted the full scores",
            f"Each point is a finalist: a configuration that was screened and then trained in "
            f"full. {correlation_note}",
            figure=plot_screening_against_full(metric, pairs),
        ),
    ]


def plot_best_against_compute(metric: str, progress: pd.DataFrame) -> Figure | None:
    """Draw each full training's score, and the best so far, against the compute spent."""
    if progress.empty:
        return None
    figure, [axes] = panels(size=(9, 3.2))
    axes.step(progress["spent"], progress["best"], where="post", color=get_colour(0))
    axes.scatter(progress["spent"], progress["score"], color=get_colour(0))
    axes.set(xlabel="full trainings spent", ylabel=format_plot_label(metric), xlim=(0, None))
    return figure


def plot_screening_against_full(metric: str, pairs: Mapping[str, pd.DataFrame]) -> Figure | None:
    """Draw the finalists' full scores against their screening scores, a panel per fidelity."""
    nonempty_pairs = {name: rows for name, rows in pairs.items() if len(rows)}
    if not nonempty_pairs:
        return None
    figure, axes = panels(len(nonempty_pairs), size=(9, 3.2))
    for panel, (name, rows) in zip(axes, nonempty_pairs.items(), strict=True):
        panel.scatter(rows["screening"], rows["full"], color=get_colour(0))
        panel.set(xlabel=f"with {name}", ylabel=f"{format_plot_label(metric)} in full")
    return figure
