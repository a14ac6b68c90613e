import io
import math

import numpy as np
import pytest

from analysis.figures import general
from harness.synthetic_results import make_synthetic_results, make_trial_record


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("undefined_score", [math.inf, -math.inf, math.nan])
def test_learning_curves_leave_gap_at_undefined_epoch(undefined_score):
    results = make_synthetic_results(
        make_trial_record("a", 3.0, 0, curve=[undefined_score, 2.0, 3.0]),
        make_trial_record("a", 5.0, 1, curve=[1.0, 4.0, 5.0]),
        make_trial_record(
            "b", undefined_score, state="diverged", curve=[undefined_score, 1.0, undefined_score]
        ),
    )
    figure = general.learning_curves(results)
    figure.savefig(io.BytesIO())
    np.testing.assert_equal(figure.axes[0].lines[0].get_ydata(), [math.nan, 3.0, 4.0])
    assert figure.axes[0].get_ylim() == pytest.approx((1, 5), abs=0.5)


def test_grid_has_heat_map_and_importances():
    points = [(x, y) for x in range(4) for y in (1, 1.0, "sqrt")]
    trials = [make_trial_record(f"{x} {y}", float(x), params={"x": x, "y": y}) for x, y in points]
    results = make_synthetic_results(*trials, searched=["x", "y"])
    cell_values = general.heat_map(results).axes[0].images[0].get_array()
    assert cell_values.tolist() == [[0] * 3, [1] * 3, [2] * 3, [3] * 3]
    assert general.compute_importances(results)["x"] > 0.9


def test_pareto_front_labels_non_dominated_trials():
    points = [(9.0, 5.0), (8.0, 6.0), (1.0, 1.0)]
    trials = [
        make_trial_record(str(score), score, metrics={"val/cost": cost}) for score, cost in points
    ]
    results = make_synthetic_results(*trials, objective={"val/score": "max", "val/cost": "min"})
    assert [text.get_text() for text in general.pareto_front(results).axes[0].texts] == ["0", "2"]
