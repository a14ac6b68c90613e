import pandas as pd

from analysis.figures.style import get_line_style


def test_line_style_is_unique_for_baseline_and_70_configurations():
    rows = [pd.Series({"label": "a", "baseline": index == 20}) for index in range(71)]
    styles = [get_line_style(index, row) for index, row in enumerate(rows)]
    assert len({(style["color"], style["linestyle"]) for style in styles}) == 71
    assert styles[20] == {"color": "k", "linestyle": "-", "label": "a (baseline)"}
