import math

import pytest

from harness.launching import read_trials_csv
from harness.scripted_sweeps import get_x_values, run_toy_search
from search.selection.ranking import rank_trials
from search.sweep.cost import count_remaining_trials
from search.sweep.directory import read_manifest
from search.sweep.study import StudyWriter, read_trials
from tests.support.commands import write_model

SAMPLERS = ["tpe", "gp", "random", "qmc", "nsga2"]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_relaunches_do_not_change_sequential_search(tmp_path, sampler):
    sets = f"sampler={sampler}", "epochs=1", "baseline.x=0.9"
    uninterrupted = get_x_values(run_toy_search(tmp_path / "a", *sets, "trials=12"))
    launches = [
        get_x_values(run_toy_search(tmp_path / "b", *sets, f"trials={n}")) for n in (3, 10, 12)
    ]
    assert [len(launch) for launch in launches] == [3, 7, 2] and len(set(uninterrupted)) == 12
    assert uninterrupted[0] == 0.9 and [x for launch in launches for x in launch] == pytest.approx(
        uninterrupted
    )


# Of ten points, TPE puts most near the optimum, while GP locates it precisely and then explores.
# With random sampling, the median distance to the optimum is 0.25 and the minimum is 0.03.
@pytest.mark.parametrize(("sampler", "rank", "max_distance"), [("tpe", 4, 0.1), ("gp", 0, 0.005)])
def test_adaptive_samplers_converge_to_optimum(tmp_path, sampler, rank, max_distance):
    tried = get_x_values(run_toy_search(tmp_path, f"sampler={sampler}", "trials=20", "epochs=1"))
    assert sorted(abs(x - 0.3) for x in tried[10:])[rank] < max_distance


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_discrete_space_is_exhausted_without_repeats(tmp_path, sampler):
    sets = f"sampler={sampler}", "params.x=[0.1, 0.3]", "params.n={low=1,high=5}", "epochs=1"
    points = [
        tuple(t.configuration.params[n] for n in "xn") for t in run_toy_search(tmp_path, *sets)
    ]
    assert sorted(points) == [(x, n) for x in (0.1, 0.3) for n in range(1, 6)]
    assert count_remaining_trials(read_manifest(tmp_path), read_trials(tmp_path)) == 0


def test_stepped_range_does_not_retrain_baseline(tmp_path):
    trials = run_toy_search(tmp_path, "params.x={low=0,high=0.5,step=0.1}", "baseline.x=0.3")
    assert sorted(get_x_values(trials)) == [0, 0.1, 0.2, 0.3, 0.4, 0.5]


@pytest.mark.parametrize("sampler", ["grid", "random", "tpe"])
def test_equal_int_float_and_bool_are_distinct_choices(medsweep, tmp_path, sampler):
    field, choices = "kind: bool | int | float | str = 2", 'kind = [1, 1.0, true, "sqrt"]'
    space = write_model(tmp_path, "", choices, f'sampler = "{sampler}"\ntrials = 9', fields=field)
    for _ in range(2):
        medsweep("launch", "--space", space, "--out", "s")
        assert sorted(row["kind"] for row in read_trials_csv("s")) == ["1", "1.0", "True", "sqrt"]


@pytest.mark.parametrize("sampler", ["nsga2", "tpe"])
def test_pareto_set_matches_optuna(tmp_path, sampler):
    objective = 'objective={"val/score"="max","val/cost"="min"}'
    trials = run_toy_search(tmp_path, f"sampler={sampler}", objective, "trials=24", "epochs=1")
    manifest = read_manifest(tmp_path)
    ranking = rank_trials(manifest, trials)
    front = [entry for entry in ranking if entry.on_front]
    assert 1 < len(front) < 24 and ranking[: len(front)] == front
    best = StudyWriter(tmp_path, manifest).study.best_trials
    assert {entry.compute_mean("val/cost") for entry in front} == {
        trial.params["x"] for trial in best
    }


@pytest.mark.parametrize("sampler", ["gp", "nsga2"])
def test_samplers_that_see_only_complete_trials_still_avoid_divergence(tmp_path, sampler):
    def get_diverging_metrics(spec, epoch):
        x = spec.configuration.params["x"]
        return {"val/score": math.nan if x > 0.6 else x}

    sets = f"sampler={sampler}", "epochs=1", "trials=20", "params.n={low=1,high=999}"
    late = run_toy_search(tmp_path, *sets, metrics=get_diverging_metrics)[10:]
    assert sum(trial.state == "diverged" for trial in late) <= 5
