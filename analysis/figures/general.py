"""Figures that suit any sweep."""

import warnings

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analysis.figures.style import (
    GREY,
    add_legend,
    format_plot_label,
    get_colour,
    get_line_style,
    mask_infinite,
    panels,
    plot_mean_line,
)
from analysis.results import Results
from analysis.sections import Section

_HIGHLIGHTED_COUNT = 5  # the number of best configurations whose learning curves are in colour
_MAX_CELLS = 400
_MAX_PANELS = 12


def sections(results: Results, recommended: str | None = None) -> list[Section]:
    """Return the sections that every report has. `recommended` is a configuration's id."""
    race_note = " In a race, the means are over different runs." if results.about.budget else ""
    candidate_note = "".join(
        f"Candidate: {label}. "
        for label in _select_candidate(results, recommended)["label"]
        if label
    )
    return [
        Section(
            "Learning curves",
            "Means, in bands from the lowest run to the highest. "
            "Grey lines are the other trials, including screened and pruned ones.",
            figure=learning_curves(results),
        ),
        Section(
            "Scores in detail",
            f"{candidate_note}Means over the search's runs, on validation or in training.",
            table=build_details_table(results, recommended),
        ),
        Section(
            "The grid",
            f"Mean {results.metric}. The stronger the blue, the better.{race_note}",
            figure=heat_map(results),
        ),
        Section(
            "Parameter importance",
            "How strongly each parameter determines whether a configuration is in the best 25% "
            "(PED-ANOVA). The importances sum to 1 even if every difference is noise.",
            figure=importance(results),
        ),
        Section(
            "Pareto front", "Points are labelled with trial numbers.", figure=pareto_front(results)
        ),
    ]


def learning_curves(results: Results) -> Figure | None:
    """Draw the best configurations and the baseline in colour, and every other trial in grey."""
    curves = results.curves(results.metric)
    curves[results.metric] = mask_infinite(curves[results.metric])
    if curves[results.metric].isna().all():
        return None
    figure, [axes] = panels()
    ranking = results.ranking
    highlighted = ranking[(ranking.index < _HIGHLIGHTED_COUNT) | ranking["baseline"]]
    in_colour = curves["configuration"].isin(highlighted["configuration"])
    in_colour &= curves["trial"].isin(results.ranked["trial"])
    curves, other_curves = curves[in_colour], curves[~in_colour]
    points = other_curves[["epoch", results.metric]].to_numpy(float)
    lines = np.split(points, np.flatnonzero(np.diff(other_curves["trial"])) + 1)
    axes.add_collection(LineCollection(lines, colors=GREY, linewidths=0.6))
    ends = other_curves.drop_duplicates("trial", keep="last")
    axes.scatter(ends["epoch"], ends[results.metric], s=5, color=GREY)
    for index, row in highlighted.iterrows():
        configuration_curves = curves[curves["configuration"] == row["configuration"]]
        plot_mean_line(
            axes, configuration_curves, "epoch", results.metric, **get_line_style(index, row)
        )
    axes.set(xlabel="epoch", ylabel=format_plot_label(results.metric))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, axes)
    return figure


def build_details_table(results: Results, recommended: str | None = None) -> pd.DataFrame | None:
    """Return the training loss and the validation scores of a candidate and the baseline.

    Returns None if the sweep has no such metric besides its objectives.
    """
    ranking = results.ranking
    names = [name for name in ranking if name.startswith("val/") or name == "train/loss"]
    if not set(names) - set(results.about.objective):
        return None
    rows = pd.concat([_select_candidate(results, recommended), ranking[ranking["baseline"]]])
    columns = {
        "baseline" if row["baseline"] else "candidate": row[names] for _, row in rows.iterrows()
    }
    return pd.DataFrame(columns, dtype=float).rename_axis("metric").reset_index()


def _select_candidate(results: Results, recommended: str | None) -> pd.DataFrame:
    """Return the ranking's row of `recommended`, or else of the best, excluding the baseline.

    The result is empty if no other configuration is ranked.
    """
    others = results.ranking[results.ranking["baseline"].eq(False)]
    is_recommended = others["configuration"] == recommended
    return others[is_recommended] if is_recommended.any() else others.head(1)


def heat_map(results: Results) -> Figure | None:
    """Draw a grid's scores, or return None if the configurations do not form a small grid.

    The last parameter is on the x axis and the one before it on the y axis. Each combination of the
    other parameters gets a panel.
    """
    table = results.ranking
    names = [name for name in ["variant", *results.searched] if table[name].nunique() > 1]
    if len(names) < 2:
        return None
    table = table.assign(**{n: table[n].map(str) for n in names if table[n].dtype == object})
    *outer, y_name, x_name = names
    groups = list(table.groupby(outer)) if outer else [((), table)]
    rows, columns = (sorted(table[name].dropna().unique()) for name in (y_name, x_name))
    cell_count = len(groups) * len(rows) * len(columns)
    mostly_empty = cell_count > 3 * len(table)
    if len(groups) > _MAX_PANELS or cell_count > _MAX_CELLS or mostly_empty:
        return None
    figure, axes = panels(len(groups), size=(9, max(3.2, 0.45 * len(rows))))
    low, high = table[results.metric].min(), table[results.metric].max()
    colours = "Blues" if results.sign > 0 else "Blues_r"
    for panel, (values, group) in zip(axes, groups, strict=True):
        cells = group.pivot_table(results.metric, y_name, x_name).reindex(
            index=rows, columns=columns
        )
        panel.imshow(cells, colours, vmin=low, vmax=high, aspect="auto")
        for (y, x), value in np.ndenumerate(cells.to_numpy()):
            dark = (value - (low + high) / 2) * results.sign > 0.1 * (high - low)
            text = f"{value:.3g}" if np.isfinite(value) else ""
            panel.text(x, y, text, ha="center", va="center", size=9, color="w" if dark else "k")
        panel.set_xticks(range(len(columns)), map(format_plot_label, columns))
        panel.set_yticks(range(len(rows)), map(format_plot_label, rows))
        title = ", ".join(
            f"{format_plot_label(n)} = {format_plot_label(v)}"
            for n, v in zip(outer, values, strict=True)
        )
        panel.set(xlabel=format_plot_label(x_name), ylabel=format_plot_label(y_name), title=title)
    return figure


def compute_importances(results: Results) -> pd.Series:
    """Return each parameter's importance for ranking in the best 25%, by Optuna's PED-ANOVA.

    The result is empty for fewer than 2 varied parameters or 8 configurations.
    """
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    table = results.ranking
    names = [
        name for name in ["variant", *results.searched] if table[name].astype(str).nunique() > 1
    ]
    if len(names) < 2 or len(table) < 8:
        return pd.Series(dtype=float)
    values = table[names].copy()
    distributions: dict[str, optuna.distributions.BaseDistribution] = {}
    for name in names:
        if pd.api.types.is_numeric_dtype(values[name]) and values[name].nunique() > 8:
            # Ranks are the same whether the range was searched on a linear or a log scale.
            values[name] = values[name].rank(pct=True).fillna(0)
            distributions[name] = FloatDistribution(0, 1)
        else:
            values[name] = values[name].map(str)
            distributions[name] = CategoricalDistribution(sorted(set(values[name])))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize")
    for params, score in zip(values.to_dict("records"), table[results.metric], strict=True):
        study.add_trial(
            optuna.create_trial(
                params=params, distributions=distributions, value=results.sign * score
            )
        )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return pd.Series(optuna.importance.get_param_importances(study, evaluator=evaluator))


def importance(results: Results) -> Figure | None:
    """Draw the importance of each parameter as a bar."""
    fractions = compute_importances(results)
    if fractions.empty:
        return None
    figure, [axes] = panels(size=(9, 0.9 + 0.35 * len(fractions)))
    axes.barh(
        list(map(format_plot_label, fractions.index))[::-1],
        fractions.to_numpy()[::-1],
        color=get_colour(0),
    )
    axes.set(xlabel=f"relative importance for {format_plot_label(results.metric)}")
    return figure


def pareto_front(results: Results) -> Figure | None:
    """Draw the main objective against each other objective, with the Pareto set marked."""
    first, *others = results.about.objective
    table = results.ranking
    if not others or table.empty:
        return None
    figure, axes = panels(len(others))
    for panel, other in zip(axes, others, strict=True):
        panel.scatter(table[other], table[first], color=GREY, label="dominated")
        front, baseline = table[table["pareto"]], table[table["baseline"]]
        panel.scatter(front[other], front[first], color=get_colour(0), label="Pareto set")
        panel.scatter(
            baseline[other], baseline[first], 120, "none", edgecolors="k", label="baseline"
        )
        for _, row in front.head(20).iterrows():
            panel.annotate(
                str(row["trial"]), (row[other], row[first]), (4, 4), textcoords="offset points"
            )
        panel.set(xlabel=format_plot_label(other), ylabel=format_plot_label(first))
    add_legend(figure, axes[0])
    return figure
