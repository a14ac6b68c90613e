import math
import subprocess
import sys

import pytest

from analysis.ranking import Replicate, mark_pareto_set, rank_configurations


def make_replicates(**scores):
    entries = [(name, seed, v) for name, values in scores.items() for seed, v in enumerate(values)]
    return [Replicate(n, name, 0, seed, {"m": v}) for n, (name, seed, v) in enumerate(entries)]


def get_ids(ranking):
    return [entry.id for entry in ranking]


def test_rank_orders_by_mean_in_either_direction():
    runs = make_replicates(a=[0, 10], b=[6, 6], c=[1, 2])
    assert get_ids(rank_configurations(runs, {"m": "max"}, None, 2)) == ["b", "a", "c"]
    assert get_ids(rank_configurations(runs, {"m": "min"}, None, 2)) == ["c", "a", "b"]


def test_rank_requires_min_replicates_and_averages_all():
    ranking = rank_configurations(
        make_replicates(lucky=[9], a=[3, 3, 0], b=[2, 3]), {"m": "max"}, None, 2
    )
    assert [(entry.id, entry.compute_mean("m")) for entry in ranking] == [("b", 2.5), ("a", 2.0)]


def test_rank_breaks_tie_for_baseline():
    assert get_ids(
        rank_configurations(make_replicates(a=[1], b=[1], c=[1]), {"m": "max"}, "b", 1)
    ) == [
        "b",
        "a",
        "c",
    ]


def test_rank_puts_pareto_front_first():
    points = {"best": (9, 5), "dominated": (8, 6), "cheap": (1, 1)}
    runs = [Replicate(0, name, 0, 0, {"m": m, "cost": c}) for name, (m, c) in points.items()]
    ranking = rank_configurations(runs, {"m": "max", "cost": "min"}, None, 1)
    assert get_ids(ranking) == ["best", "cheap", "dominated"]
    assert [entry.on_front for entry in ranking] == [True, True, False]
    assert mark_pareto_set([[1, 2], [1, 2], [1, 3], [0, 9]]) == [True, True, False, True]


def test_half_width_is_half_of_the_t_interval():
    [entry] = rank_configurations(make_replicates(a=[1, 2, 3]), {"m": "max"}, None, 1)
    assert entry.compute_half_width("m") == pytest.approx(2.4841377)


@pytest.mark.parametrize("values", [[1], [1, math.nan], [1, math.inf], [math.inf, -math.inf]])
def test_half_width_is_none_for_single_or_undefined_replicate(values):
    [entry] = rank_configurations(make_replicates(a=values), {"m": "max"}, None, 1)
    assert entry.compute_half_width("m") is None


def test_modules_used_by_status_import_no_heavy_library():
    code = (
        "import sys, analysis.ranking, analysis.columns, analysis.mlflow_store.database;"
        "print(sorted({'numpy', 'pandas', 'scipy', 'mlflow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
