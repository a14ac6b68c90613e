"""The UNet's figures: those of Dargent's report on orthogonal filters, and scores under attack."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from analysis.figures.style import (
    GREY,
    add_legend,
    format_plot_label,
    get_line_style,
    panels,
    plot_mean_line,
)
from analysis.results import Results
from analysis.sections import Section

_MAX_CONFIGURATIONS = 6  # in one figure
_LAYERS = {
    2: "encoder",
    6: "encoder",
    9: "bottleneck",
    10: "bottleneck",
    13: "decoder",
    18: "decoder",
}


def sections(results: Results) -> list[Section]:
    """Return the UNet's part of the report."""
    return [
        Section(
            "Cosines between filters",
            "Densities after training, on a log scale.",
            figure=similarity_histograms(results),
        ),
        Section("Similarity against depth", figure=similarity_by_depth(results)),
        Section(
            "Score and redundancy against lambda",
            "Dots are trials.",
            figure=score_against_lambda(results),
        ),
        Section(
            "Robustness", "Upper bounds: a stronger attack may exist.", figure=robustness(results)
        ),
        Section(
            "The best trial on validation slices",
            "True outlines above predicted ones.",
            picture="overlays",
        ),
    ]


def similarity_histograms(results: Results) -> Figure | None:
    """Draw the distribution of cosines between filters in six layers, before and after training."""
    counts = results.table("similarity", _select_trials(results))
    if counts.empty:
        return None
    figure, axes = panels(len(_LAYERS), size=(10, 2.4))
    edges = [(index - 100.5) / 100 for index in range(202)]
    for panel, (layer, part) in zip(axes, _LAYERS.items(), strict=True):
        layer_counts = counts[counts["layer"] == layer]
        before, after = (
            layer_counts[layer_counts["stage"] == stage] for stage in ("before", "after")
        )
        before = before[before["configuration"] == before["configuration"].iloc[0]]
        panel.hist(
            before["cosine"],
            edges,
            weights=before["count"],
            density=True,
            histtype="stepfilled",
            color=GREY,
            label="before training",
        )
        for style, rows in _iter_styled_rows(results, after):
            panel.hist(
                rows["cosine"], edges, weights=rows["count"], density=True, histtype="step", **style
            )
        panel.set(
            title=f"layer {layer}, {part}",
            xlabel="cosine",
            yscale="log",
            xlim=(-0.8, 0.8),
            ylim=(0.02, 150),
        )
    lines = [Line2D([], [], color=GREY, label="before training")]
    lines += [Line2D([], [], **style) for style, _ in _iter_styled_rows(results, counts)]
    figure.legend(handles=lines, loc="outside right upper", fontsize=8, frameon=False)
    return figure


def similarity_by_depth(results: Results) -> Figure | None:
    """Draw the mean and the standard deviation of the cosines between filters, layer by layer."""
    layers = results.layers()
    layers = layers[(layers["group"] == "similarity") & (layers["layer"] > 1)]
    layers = layers[layers["trial"].isin(results.ranked["trial"])]
    if layers.empty:
        return None
    figure, axes = panels(2, size=(10, 3.6))
    for panel, statistic in zip(axes, ("mean", "std"), strict=True):
        panel.axvspan(8.5, 10.5, color=GREY, alpha=0.2, lw=0)
        for style, rows in _iter_styled_rows(results, layers):
            plot_mean_line(panel, rows, "layer", statistic, **style)
        panel.set(
            xlabel="layer (bottleneck shaded)",
            ylabel=f"{statistic} of cosines",
            xticks=range(2, 19, 2),
        )
    counts = results.table("similarity", _select_trials(results).head(1))
    if not counts.empty:
        fan_in = counts[counts["layer"] > 1].groupby("layer")["fan_in"].first()
        axes[1].plot(fan_in.index, fan_in**-0.5, "k:", label="random filters")
    add_legend(figure, axes[1])
    return figure


def score_against_lambda(results: Results) -> Figure | None:
    """Draw the main objective and the bottleneck's redundancy against the penalty's weight."""
    metrics = results.metric, "similarity/bottleneck_std"
    if "ortho_lambda" not in results.searched or not results.has_ranking_values(*metrics):
        return None
    runs = results.ranked
    lambdas = runs["ortho_lambda"]
    if lambdas.nunique() < 2:
        return None
    figure, axes = panels(2, size=(9, 3.2))
    for panel, metric in zip(axes, metrics, strict=True):
        panel.scatter(lambdas, runs[metric], s=14, color=GREY)
        if results.searched == ["ortho_lambda"]:
            plot_mean_line(panel, runs, "ortho_lambda", metric, color="dimgrey")
        linear_threshold = 10 ** np.floor(np.log10(lambdas[lambdas > 0].min()))
        panel.set_xscale("symlog", linthresh=linear_threshold)
        panel.set(
            xlabel="ortho_lambda",
            ylabel=format_plot_label(metric),
            xlim=(-linear_threshold / 4, 2 * lambdas.max()),
        )
    return figure


def robustness(results: Results) -> Figure | None:
    """Draw the score against the strength of each attack."""
    runs = _select_trials(results)
    scores = results.table("robustness", runs)
    if scores.empty:
        return None
    metric = f"val/{scores['metric'].iloc[0]}"
    clean = runs[["configuration", metric]].rename(columns={metric: "score"}).assign(epsilon=0.0)
    figure, axes = panels(2, size=(10, 3.6))
    for panel, (attack, attacked) in zip(axes, scores.groupby("attack"), strict=True):
        for style, rows in _iter_styled_rows(results, pd.concat([clean, attacked])):
            plot_mean_line(panel, rows, "epsilon", "score", **style)
        panel.set(
            title=str(attack).upper(),
            xlabel="epsilon, as a fraction of the intensity range",
            ylabel=metric,
            ylim=(0, 1),
        )
    add_legend(figure, axes[0])
    return figure


def _select_configurations(results: Results) -> pd.DataFrame:
    """Return the rows of the baseline and the best other configurations, by rising lambda."""
    best = results.ranking.sort_values("baseline", ascending=False, kind="stable").head(
        _MAX_CONFIGURATIONS
    )
    return best.sort_values([name for name in ("ortho_lambda", "trial") if name in best])


def _select_trials(results: Results) -> pd.DataFrame:
    """Return the trials of the configurations that are shown."""
    return _select_configurations(results)[["configuration"]].merge(results.ranked)


def _iter_styled_rows(results: Results, frame: pd.DataFrame) -> Iterator[tuple[dict, pd.DataFrame]]:
    """Yield the line style and the rows of `frame` for each configuration that is shown."""
    for index, row in _select_configurations(results).iterrows():
        yield get_line_style(index, row), frame[frame["configuration"] == row["configuration"]]
