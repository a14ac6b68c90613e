"""Renders a figure for the report: a wide image, a narrow one, and a legend as text."""

import io
from dataclasses import dataclass

from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from analysis.figures.style import DASHES

# In inches. At this width, labels keep about their size on a phone.
_NARROW_WIDTH = 3.8
_NARROW_PANEL_HEIGHT = 2.6
_TICK_WIDTH = 0.4


@dataclass(frozen=True)
class PageImages:
    wide: bytes  # PNG
    narrow: bytes | None = None  # PNG, for a phone
    legend: tuple[tuple[str, str, str], ...] = ()  # each line's label, colour and SVG dashes


def render_page_images(figure: Figure) -> PageImages:
    """Render `figure` for the report. This modifies `figure`, so it cannot be used again."""
    legend = _extract_legend(figure)
    wide = _render_png(figure, dpi=110)
    if not _is_simple_grid(figure):
        return PageImages(wide, None, legend)
    _stack_panels(figure)
    return PageImages(wide, _render_png(figure, dpi=160), legend)


def _extract_legend(figure: Figure) -> tuple[tuple[str, str, str], ...]:
    """Remove each legend of lines from `figure`, and return its entries for HTML, which wraps."""
    entries = []
    for legend in list(figure.legends):
        lines = [handle for handle in legend.legend_handles if isinstance(handle, Line2D)]
        if len(lines) == len(legend.get_texts()):
            for line, text in zip(lines, legend.get_texts(), strict=True):
                dashes = DASHES.get(str(line.get_linestyle()), "none")
                label = text.get_text().replace("\n", " ").replace(r"\$", "$")
                entries.append((label, to_hex(line.get_color()), dashes))
            legend.remove()
    return tuple(entries)


def _is_simple_grid(figure: Figure) -> bool:
    """Return whether the panels can be rearranged: twin axes or a colour bar prevent that."""
    subplot_specs = [axes.get_subplotspec() for axes in figure.axes]
    are_distinct = (
        bool(subplot_specs)
        and None not in subplot_specs
        and len(set(subplot_specs)) == len(subplot_specs)
    )
    return are_distinct and figure.get_constrained_layout() and not figure.subfigs


def _stack_panels(figure: Figure) -> None:
    """Put the panels below each other, at the width of a phone, and any legend below them."""
    subplot_spec = figure.axes[0].get_subplotspec()
    assert subplot_spec
    height = figure.get_figheight() / subplot_spec.get_gridspec().nrows
    row_count = max(len(axes.get_yticks()) for axes in figure.axes)
    height = min(height, max(_NARROW_PANEL_HEIGHT, 0.25 * row_count))
    column_count = max(len(axes.get_xticks()) if axes.images else 0 for axes in figure.axes)
    width = max(_NARROW_WIDTH, _TICK_WIDTH * (column_count + 2))  # a heat map's cells hold text
    grid = figure.add_gridspec(len(figure.axes), 1)
    for row, axes in enumerate(figure.axes):
        axes.set_subplotspec(grid[row])
    for legend in figure.legends:
        legend.set_loc("outside lower center")
    figure.set_size_inches(width, height * len(figure.axes) + 0.7 * len(figure.legends))


def _render_png(figure: Figure, dpi: int) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()
