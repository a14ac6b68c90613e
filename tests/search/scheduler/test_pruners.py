import math

import optuna
import pytest

from harness.scripted_sweeps import compute_quadratic_metrics, run_toy_search
from search.selection.ranking import rank_trials
from search.sweep.directory import read_manifest
from search.sweep.study import StudyWriter


@pytest.mark.parametrize("pruner", ["median", "halving", "hyperband"])
def test_pruning_persists_across_relaunches_and_skips_baseline(tmp_path, pruner):
    sets = f"pruner={pruner}", "epochs=9", "trials=16"
    uninterrupted = run_toy_search(tmp_path / "a", *sets)
    relaunched = [
        trial for _ in range(4) for trial in run_toy_search(tmp_path / "b", *sets, limit=4)
    ]
    assert [(t.state, t.curve) for t in relaunched] == [(t.state, t.curve) for t in uninterrupted]
    pruned = [trial for trial in uninterrupted if trial.state == "pruned"]
    manifest = read_manifest(tmp_path / "a")
    assert len(pruned) >= 3 and len(rank_trials(manifest, uninterrupted)) == 16 - len(pruned)
    study = StudyWriter(tmp_path / "a", manifest)
    assert {study.get_frozen_trial(trial).state for trial in pruned} == {
        optuna.trial.TrialState.PRUNED
    }
    assert [t.state for t in run_toy_search(tmp_path / "b", *sets, "baseline.x=5")] == ["complete"]


def test_pruned_configuration_runs_no_further_seeds(tmp_path):
    trials = run_toy_search(tmp_path, "pruner=halving", "trials=8", "seeds=3")
    survivors = [t for t in trials if t.spec.seed == 0 and t.state == "complete"]
    assert 0 < len(survivors) < 8 and len(trials) == 8 + 2 * len(survivors)
    assert all(trial.state == "complete" for trial in trials if trial.spec.seed)


@pytest.mark.parametrize("pruner", ["median", "halving"])
def test_infinite_score_is_not_pruned(tmp_path, pruner):
    def get_initially_infinite_metrics(spec, epoch):
        undefined = spec.configuration.params["x"] == 0.3 and epoch < 4
        return {"val/score": -math.inf} if undefined else compute_quadratic_metrics(spec, epoch)

    sets = "sampler=grid", "params.x=[0, 0.1, 0.6, 0.9, 0.3]", f"pruner={pruner}"
    assert (
        run_toy_search(tmp_path, *sets, metrics=get_initially_infinite_metrics)[-1].state
        == "complete"
    )


def test_resumed_sweep_preserves_rungs(tmp_path, monkeypatch):
    sets = "pruner=halving", "epochs=9"
    monkeypatch.setattr("search.driver.preparation.compute_first_pruned_epoch", lambda epochs: 1)
    run_toy_search(tmp_path, *sets, "trials=4")
    monkeypatch.undo()
    later = run_toy_search(tmp_path, *sets, "trials=20")
    assert {trial.epochs for trial in later if trial.state == "pruned"} == {1, 3}


def test_nearly_complete_trial_is_not_pruned(tmp_path):
    def get_late_reversing_metrics(spec, epoch):
        return {"val/score": spec.configuration.params["x"] * (1 if epoch < 90 else -1)}

    sets = "sampler=grid", "params.x=[1, 2, 3, 4]", "pruner=halving", "epochs=100"
    assert {
        trial.state for trial in run_toy_search(tmp_path, *sets, metrics=get_late_reversing_metrics)
    } == {"complete"}


def test_seeds_of_single_configuration_do_not_start_median_pruner(tmp_path):
    sets = "sampler=grid", "pruner=median", "seeds=3"
    run_toy_search(tmp_path, *sets, "params.x=[0.3]")
    assert {t.state for t in run_toy_search(tmp_path, *sets, "params.x=[0.3, 0.6]")} == {"complete"}
