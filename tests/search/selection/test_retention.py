import math
from dataclasses import replace

import pytest

from harness.scripted_sweeps import run_toy_search
from search.selection.ranking import rank_trials
from search.selection.retention import Retention
from search.sweep.directory import read_manifest
from search.sweep.storage import Storage
from search.sweep.study import read_trials


@pytest.fixture
def sweep(tmp_path):
    """Ranked 0.3, 0.2, 0.1 and then the baseline, with a checkpoint and weights for each."""
    sets = "sampler=grid", "params.x=[0.9, 0.1, 0.2, 0.3]", "baseline.x=0.9"
    trials = run_toy_search(tmp_path, *sets)
    storage = Storage(str(tmp_path / "checkpoints"))
    for trial in trials:
        for kind in ("checkpoint", "weights"):
            storage.write(f"{trial.key}.{kind}.pt", b"")
    return storage, read_manifest(tmp_path), trials


def list_trials_with_file(storage, trials, kind):
    return [trial.number for trial in trials if f"{trial.key}.{kind}.pt" in storage.list_files()]


def test_only_resumable_trial_keeps_checkpoint(sweep):
    storage, manifest, trials = sweep
    states = ["complete", "pruned", "failed", "diverged"]
    for trial, state in zip(trials, states, strict=True):
        Retention(storage, manifest, None).on_trial_end(replace(trial, state=state), lambda: trials)
    assert list_trials_with_file(storage, trials, "checkpoint") == [2]
    assert list_trials_with_file(storage, trials, "weights") == [0, 1, 2, 3]


@pytest.mark.parametrize(("keep_count", "expected"), [(0, [0]), (1, [0, 3]), (2, [0, 2, 3])])
def test_weights_of_best_and_baseline_are_retained(sweep, keep_count, expected):
    storage, manifest, trials = sweep
    Retention(storage, manifest, keep_count).delete_unneeded_files(trials)
    assert list_trials_with_file(storage, trials, "weights") == expected


def test_temporary_files_are_deleted_only_on_request(sweep):
    storage, manifest, trials = sweep
    storage.write("a.draft", b"")
    Retention(storage, manifest, None).delete_unneeded_files(trials)
    assert "a.draft" in storage.list_files()
    Retention(storage, manifest, None).delete_unneeded_files(trials, include_temporary=True)
    assert "a.draft" not in storage.list_files()


RACE = "sampler=grid", "params.x=[0, 1, 2, 3]", "baseline.x=0", "epochs=1"


def store_weights(directory, trials):
    storage = Storage(str(directory / "checkpoints"))
    for trial in trials:
        storage.write(f"{trial.key}.weights.pt", b"")
    return storage


def test_race_retains_weights_of_later_winner(tmp_path):
    def get_metrics(spec, epoch):
        x = spec.configuration.params["x"]
        return {"val/score": 9.0 if x == 1 and spec.seed else x}

    first_trials = run_toy_search(tmp_path, *RACE, "budget=4", metrics=get_metrics)
    storage = store_weights(tmp_path, first_trials)
    run_toy_search(tmp_path, *RACE, "budget=20", "seeds=3", metrics=get_metrics, keep_weights=1)
    winner = rank_trials(read_manifest(tmp_path), read_trials(tmp_path))[0]
    assert winner.id == first_trials[1].configuration.id
    assert list_trials_with_file(storage, first_trials, "weights") == [0, 1, 2, 3]


def test_race_deletes_weights_of_diverged_configuration(tmp_path):
    def get_metrics(spec, epoch):
        x = spec.configuration.params["x"]
        return {"val/score": math.nan if x == 3 and spec.seed else x}

    first_trials = run_toy_search(tmp_path, *RACE, "budget=4", metrics=get_metrics)
    storage = store_weights(tmp_path, first_trials)
    run_toy_search(tmp_path, *RACE, "budget=10", metrics=get_metrics, keep_weights=1)
    assert list_trials_with_file(storage, first_trials, "weights") == [0, 1, 2]


def test_missing_weights_of_the_best_configuration_are_described(sweep):
    storage, manifest, trials = sweep
    retention = Retention(storage, manifest, 0)
    assert retention.describe_missing_weights(trials) is None
    retention.delete_unneeded_files(trials)
    assert "x=0.3, has no weights for trial 3" in retention.describe_missing_weights(trials)
