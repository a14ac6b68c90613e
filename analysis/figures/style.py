"""The style that all figures share."""

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY = "#b4b8bf"
MAX_LINES = 16

# Matplotlib's tab20, dark colours first, without the two greys that resemble GREY.
_COLOURS = [
    colormaps["tab20"](n) for n in (*range(0, 20, 2), *range(1, 20, 2)) if n not in (14, 15)
]
DASHES = {"-": "none", "--": "7 3", ":": "2 3", "-.": "7 3 2 3"}  # in Matplotlib, and in SVG


def panels(
    count: int = 1, across: int = 3, size: tuple[float, float] = (9, 4.2)
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `count` axes. `size` is that of one row of axes, in inches."""
    across, row_count = min(across, count), math.ceil(count / across)
    figure = Figure((size[0], size[1] * row_count), layout="constrained")
    axes = [figure.add_subplot(row_count, across, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def get_colour(index: int) -> Any:
    """Return the colour of the line with this index: nine dark colours, then nine light ones."""
    return _COLOURS[index % len(_COLOURS)]


def get_line_style(index: int, row: pd.Series) -> dict[str, Any]:
    """Return the colour, dashes and label that the ranking's `row` at `index` has in every figure.

    The baseline is black. Each time that the colours are exhausted, the dashes change.
    """
    label = format_plot_label(row["label"])
    if row["baseline"]:
        return {"color": "k", "linestyle": "-", "label": f"{label} (baseline)"}
    dashes = list(DASHES)[index // len(_COLOURS) % len(DASHES)]
    return {"color": get_colour(index), "linestyle": dashes, "label": label}


def format_plot_label(value: Any) -> str:
    """Return a value as a short label, which Matplotlib will not read as a formula."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return textwrap.fill(text, 70).replace("$", r"\$")


def mask_infinite(values: pd.Series) -> pd.Series:
    """Return the values with NaN in place of infinity. Matplotlib draws NaN as a gap."""
    return values.astype(float).replace([np.inf, -np.inf], np.nan)


def add_legend(figure: Figure, axes: Axes) -> None:
    """Put the legend of these axes to the right of the figure."""
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside right upper", fontsize=8, frameon=False
    )


def plot_mean_line(axes: Axes, frame: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """Draw the mean over seeds, in a band from the lowest seed to the highest.

    The line has a gap wherever the value of any seed is not finite.
    """
    groups = mask_infinite(frame[y]).groupby(frame[x].to_numpy())
    values = groups.agg(["mean", "min", "max"])
    values.loc[groups.count() < groups.size()] = np.nan
    [line] = axes.plot(
        values.index, values["mean"], marker="o" if len(values) < 8 else None, ms=4, **style
    )
    axes.fill_between(
        values.index, values["min"], values["max"], color=line.get_color(), alpha=0.1, lw=0
    )
