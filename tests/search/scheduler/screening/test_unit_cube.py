import numpy as np
import pytest

from harness.launching import TOY
from harness.scripted_sweeps import load_plan
from search.scheduler.screening.unit_cube import UnitCube


@pytest.mark.parametrize(
    "values",
    [
        "x={low=1e-5,high=3,log=true}",
        "x={low=-1,high=0.5,step=0.1}",
        "n={low=2,high=300,log=true}",
        "n={low=2,high=12,step=5}",
        "n=[32,8,16]",
        'epoch_log=["a","b","c"]',
    ],
)
def test_coordinates_round_trip_through_valid_parameters(values):
    space = load_plan(TOY, f"params.{values}").search_space
    cube = UnitCube(space)
    for coordinates in cube.round_coordinates(
        np.random.default_rng(0).uniform(-0.2, 1.2, (50, len(cube)))
    ):
        params = space.decode(cube.decode(coordinates))
        assert all(space.dimensions[name].has_value(value) for name, value in params.items())
        assert cube.encode(params) == pytest.approx(coordinates)


def test_baseline_outside_space_maps_beyond_nearest_bound():
    cube = UnitCube(
        load_plan(
            TOY, "params.x={low=1,high=100,log=true}", 'params.epoch_log=["a","b"]'
        ).search_space
    )
    points = np.array([cube.encode({"x": x, "epoch_log": "other"}) for x in (0, 10, 1000)])
    assert cube.compute_features(points) == pytest.approx(
        np.array([[-0.5, 0, 0], [0.5, 0, 0], [1.5, 0, 0]])
    )
