import math
from collections import Counter

import numpy as np
import pytest

from harness.launching import TOY, read_trials_csv
from harness.scripted_sweeps import get_x_values, run_toy_search
from harness.simulations.racing import (
    prepare_grid,
    run_selection,
    sample_scores,
    select_with_even_allocation,
)
from search.sweep.study import read_trials
from tests.support.commands import make_set_flags

GRID = "sampler=grid", "params.x=[0, 1, 2, 3, 4, 5]", "baseline.x=0", "epochs=2"


def get_tied_metrics(spec, epoch):
    """Return noisy scores on which x = 4 and x = 5 tie, far ahead of the rest."""
    x = spec.configuration.params["x"]
    noise = np.random.default_rng([int(x), spec.seed]).normal(0, 0.1)
    return {"val/score": min(x, 4) + noise}


def test_budget_goes_to_candidates_and_baseline(tmp_path):
    runs = Counter(
        get_x_values(run_toy_search(tmp_path, *GRID, "budget=30", metrics=get_tied_metrics))
    )
    assert runs.total() == 30 and runs[4] + runs[5] >= 20 and runs[1] == runs[2] == 1
    assert runs[0] >= max(runs.values()) // 3 >= 3


@pytest.mark.parametrize("workers", [1, 4])
def test_budget_is_never_exceeded_and_raising_it_extends_race(tmp_path, workers):
    for budget, new_count in ((6, 6), (15, 9), (15, 0), (10, 0), (20, 5)):
        ended = run_toy_search(
            tmp_path, *GRID, f"budget={budget}", metrics=get_tied_metrics, workers=workers
        )
        assert len(ended) == new_count
    assert run_toy_search(tmp_path, *GRID, metrics=get_tied_metrics) == []  # --budget was forgotten
    assert len({trial.spec for trial in read_trials(tmp_path)}) == 20


def test_interruptions_do_not_change_race(tmp_path):
    uninterrupted = run_toy_search(tmp_path / "a", *GRID, "budget=18", metrics=get_tied_metrics)
    for _ in range(9):
        run_toy_search(tmp_path / "b", *GRID, "budget=18", metrics=get_tied_metrics, limit=2)
    assert [t.spec for t in read_trials(tmp_path / "b")] == [t.spec for t in uninterrupted]


def test_clear_winner_ends_race_early(medsweep):
    command = "launch", "--space", TOY, "--out", "s", *make_set_flags(*GRID, "params.x=[0.3, 1, 2]")
    output = medsweep(*command, "--budget", 200)
    assert (
        "The race is settled" in output
        and "--budget" not in output
        and len(read_trials_csv("s")) < 60
    )
    assert "0 continuing, 0 new" in medsweep("resume", "s")


def test_unsettled_race_prints_resume_command(medsweep):
    output = medsweep("launch", "--space", TOY, "--out", "s", *make_set_flags(*GRID), "--budget", 7)
    assert "The race is not settled" in output and "medsweep resume s --budget 14" in output


def test_budget_below_grid_size_is_rejected_before_launch(medsweep, tmp_path):
    command = "launch", "--space", TOY, "--out", "s", *make_set_flags(*GRID)
    assert "takes 6 trainings" in medsweep(*command, "--budget", 5, status=2)
    assert not (tmp_path / "s").exists()
    medsweep(*command, "--budget", 8)
    assert "takes 9 trainings" in medsweep(*command, "--set", "params.x=[9]", status=2)


@pytest.mark.parametrize("pruner", ["none", "halving"])
def test_sampler_and_race_use_same_budget(tmp_path, pruner):
    trials = run_toy_search(
        tmp_path, "sampler=tpe", "trials=50", "budget=12", "seeds=2", f"pruner={pruner}"
    )
    assert 50 < sum(trial.epochs for trial in trials) <= 60


def test_configuration_that_diverges_on_later_seed_is_eliminated(medsweep, tmp_path):
    def get_unstable_metrics(spec, epoch):
        diverges = spec.configuration.params["x"] == 5 and spec.seed == 1
        return {"val/score": math.nan if diverges else spec.configuration.params["x"]}

    run_counts = Counter(
        get_x_values(
            run_toy_search(tmp_path / "s", *GRID, "budget=20", metrics=get_unstable_metrics)
        )
    )
    assert run_counts[5] == 2 and "Recommended: x=4" in medsweep("status", "s")


@pytest.mark.slow
def test_race_has_lower_regret_than_uniform_allocation():
    sweep, scenarios = (
        prepare_grid("budget=54"),
        [sample_scores(seed, noise=1) for seed in range(60)],
    )
    race_regret = np.mean(
        [truth.max() - truth[run_selection(sweep, scores)[1]] for truth, scores in scenarios]
    )
    uniform_regret = np.mean(
        [
            truth.max() - truth[select_with_even_allocation(scores, 54)]
            for truth, scores in scenarios
        ]
    )
    assert race_regret < 0.7 * uniform_regret
