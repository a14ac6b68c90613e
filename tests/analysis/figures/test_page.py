import io

from PIL import Image

from analysis.figures.page import render_page_images
from analysis.figures.style import add_legend, format_plot_label, panels


def test_page_images_stack_panels_and_extract_legend():
    figure, axes = panels(2)
    label = "a=$1 " * 20 + "last=1"
    axes[0].plot([0, 1], color="k", linestyle="--", label=format_plot_label(label))
    add_legend(figure, axes[0])
    images = render_page_images(figure)
    wide, narrow = (Image.open(io.BytesIO(png)) for png in (images.wide, images.narrow))
    assert wide.width > wide.height
    assert narrow.width < narrow.height
    upper, lower = (panel.get_position() for panel in axes)
    assert upper.y0 > lower.y1
    assert upper.width > 0.7
    assert images.legend == ((label, "#000000", "7 3"),)


def test_page_images_have_no_narrow_layout_for_twin_axes():
    figure, [axes] = panels()
    axes.twinx()
    assert render_page_images(figure).narrow is None
