import math
from collections import Counter

import numpy as np
import optuna
import pytest

from analysis.ranking import is_settled
from harness.scripted_sweeps import (
    compute_quadratic_metrics,
    get_x_values,
    open_scheduler,
    run_toy_search,
)
from search.scheduler.screening.allocation import allocate_budget
from search.selection.ranking import rank_trials
from search.sweep.directory import read_manifest
from search.sweep.study import StudyWriter, read_trials

AUTO = "sampler=auto", "trials=999", "epochs=9", "baseline.x=0.9"


def get_best_x(directory):
    trials = read_trials(directory)
    leader = rank_trials(read_manifest(directory), trials)[0]
    return trials[leader.replicates[0].trial].configuration.params["x"]


def compute_spent_budget(directory):
    return (
        sum(trial.epochs for trial in read_trials(directory))
        / read_manifest(directory).space.epochs
    )


@pytest.mark.parametrize("can_continue", [True, False])
def test_auto_screens_many_and_recommends_fully_trained_configuration(tmp_path, can_continue):
    run_toy_search(tmp_path, *AUTO, "budget=7", ignores_max_epochs=can_continue)
    trials = read_trials(tmp_path)
    counts_by_epochs = Counter(trial.epochs for trial in trials)
    assert get_x_values(trials)[0] == 0.9 and trials[0].state == "complete"
    assert (
        counts_by_epochs[1] >= 15
        and counts_by_epochs[3]
        and counts_by_epochs[9] >= 3
        and 6.8 < compute_spent_budget(tmp_path) <= 7
    )
    assert {t.epochs for t in trials if t.state == "complete"} == {9}
    assert abs(get_best_x(tmp_path) - 0.3) < 0.02
    # A continued trial keeps its record. Otherwise each `max_epochs` is a separate trial.
    assert (len(set(get_x_values(trials))) == len(trials)) == can_continue
    study = StudyWriter(tmp_path, read_manifest(tmp_path)).study
    complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    assert len(complete) == counts_by_epochs[9]


@pytest.mark.parametrize("seed", range(12))
def test_any_budget_is_respected_and_gives_recommendation(tmp_path, seed):
    rng = np.random.default_rng(seed)
    epochs, seeds, budget = (
        rng.choice([1, 2, 5, 10]),
        rng.choice([1, 1, 2]),
        rng.integers(2, 5),
    )
    budget *= seeds
    sets = [
        "sampler=auto",
        f"epochs={epochs}",
        f"seeds={seeds}",
        f"trials={rng.choice([3, 99])}",
    ]
    sets += ["baseline.x=0.9"] * (seed % 2)
    options = {"workers": int(rng.choice([1, 4])), "ignores_max_epochs": seed % 3 > 0}
    for total in (budget, budget + 2):
        run_toy_search(tmp_path, *sets, f"budget={total}", **options)
        assert compute_spent_budget(tmp_path) <= total and 0 <= get_best_x(tmp_path) <= 1
        assert run_toy_search(tmp_path, *sets, f"budget={total}", **options) == []
    ranking = rank_trials(read_manifest(tmp_path), read_trials(tmp_path))
    every_setting_is_tried = "trials=3" in sets and len(ranking) == 3
    assert compute_spent_budget(tmp_path) > budget or (
        every_setting_is_tried and is_settled(ranking)
    )


@pytest.mark.parametrize("can_continue", [True, False])
def test_interruptions_lose_and_repeat_no_epoch(tmp_path, can_continue):
    trained = Counter()

    def record_epoch(spec, epoch):
        max_epochs = None if can_continue else spec.fidelity.epochs
        trained[spec.configuration.id, max_epochs, spec.seed, epoch] += 1
        return compute_quadratic_metrics(spec, epoch)

    while run_toy_search(
        tmp_path, *AUTO, "budget=4", metrics=record_epoch, limit=4, ignores_max_epochs=can_continue
    ):
        pass
    assert set(trained.values()) == {1} and 33 <= trained.total() <= 36
    assert trained.total() == sum(trial.epochs for trial in read_trials(tmp_path))


def test_eight_workers_stay_busy(tmp_path):
    scheduler, running_counts = open_scheduler(tmp_path / "s", *AUTO, "budget=20"), []
    while True:
        while len(scheduler.running) < 8 and scheduler.start_next():
            pass
        if not scheduler.running:
            break
        running_counts.append(len(scheduler.running))
        for key, trial in list(scheduler.running.items()):
            scheduler.add_epoch(key, compute_quadratic_metrics(trial.spec, trial.epochs + 1))
            if trial.epochs + 1 == trial.spec.fidelity.epochs:
                scheduler.end_trial(key, "complete" if trial.epochs == 8 else "screened", "", True)
    assert set(running_counts[:-9]) == {8}  # until the last training


def test_diverging_region_is_avoided(tmp_path):
    def get_diverging_metrics(spec, epoch):
        x = spec.configuration.params["x"]
        return {"val/score": math.nan if x > 0.4 else x}

    trials = run_toy_search(
        tmp_path, *AUTO, "baseline.x=0.1", "budget=40", metrics=get_diverging_metrics
    )
    late_divergences = [
        trial.state == "diverged" for trial in trials[12:] if trial.spec.fidelity.epochs == 1
    ]
    assert np.mean(late_divergences) < 0.35  # random sampling would give 0.6
    assert 0.36 < get_best_x(tmp_path) <= 0.4


def test_noisy_scores_get_more_replicates(tmp_path):
    def count_replicates(noise):
        def get_metrics(spec, epoch):
            x = spec.configuration.params["x"]
            error = np.random.default_rng([int(x * 1e9), spec.seed]).normal(0, noise)
            return {"val/score": -abs(x - 0.3) + error}

        trials = run_toy_search(
            tmp_path / str(noise), *AUTO, "epochs=3", "budget=24", metrics=get_metrics
        )
        return sum(trial.spec.seed > 0 for trial in trials)

    assert count_replicates(1.0) >= count_replicates(0.0) + 2


def test_integers_and_choices_are_searched_without_repeats(tmp_path):
    def get_metrics(spec, epoch):
        params = spec.configuration.params
        return {
            "val/score": (params["epoch_log"] == "c") - abs(params["n"] - 17) / 20 + params["x"]
        }

    sets = (
        "params.n={low=1,high=40}",
        'params.epoch_log=["a","b","c","d"]',
        "params.x=[0, 0.5, 0.2]",
    )
    run_toy_search(
        tmp_path, "sampler=auto", "epochs=9", "trials=999", "budget=8", *sets, metrics=get_metrics
    )
    trials = read_trials(tmp_path)
    best = max((t for t in trials if t.state == "complete"), key=lambda t: t.last["val/score"])
    assert best.last["val/score"] >= 1.4  # 5 of the 480 are this good
    assert len({trial.configuration for trial in trials}) == len(trials)


def test_trials_caps_the_configurations(tmp_path):
    assert len(set(get_x_values(run_toy_search(tmp_path, *AUTO, "trials=6", "budget=10")))) == 6


@pytest.mark.parametrize("seed", range(20))
def test_allocation_narrows_and_stays_within_budget(seed):
    rng = np.random.default_rng(seed)
    costs = [*np.sort(rng.uniform(0.02, 0.5, rng.integers(3))), 1.0]
    budget, max_count = rng.uniform(0, 60), int(rng.choice([4, 30, 9999]))
    counts = allocate_budget(budget, costs, max_count)
    assert np.dot(counts, costs) <= budget + 1e-9 and counts == sorted(counts, reverse=True)
    assert counts[0] <= max_count and (counts[-1] > 0) == (budget >= sum(costs))


def test_small_space_gets_fewer_screening_trials_and_more_finalists(tmp_path):
    trials = run_toy_search(tmp_path, *AUTO, "budget=20", ignores_max_epochs=False)
    counts_by_epochs = Counter(trial.epochs for trial in trials)
    finalists = {trial.configuration for trial in trials if trial.epochs == 9}
    # The default fractions would give 90 and 6.
    assert counts_by_epochs[1] < 40 and len(finalists) > 7
