import optuna
import pytest

from harness.scripted_sweeps import (
    compute_quadratic_metrics,
    get_x_values,
    open_scheduler,
    prepare_toy_sweep,
    run_toy_search,
)
from search.events import RemainingWork
from search.scheduler.scheduler import Scheduler
from search.scheduler.strategy import make_listed_strategy
from search.selection.ranking import rank_trials
from search.sweep.directory import read_manifest
from search.sweep.study import STUDY_NAME, StudyReader, StudyWriter, read_trials
from search.sweep.trial import Fidelity, TrialSpec

GRID = "sampler=grid", "params.x=[0.1, 0.2, 0.3]", "baseline.x=0.3"


def get_ranked_xs(directory):
    trials = read_trials(directory)
    by_id = {trial.configuration.id: trial for trial in trials}
    return get_x_values(by_id[entry.id] for entry in rank_trials(read_manifest(directory), trials))


def test_grid_runs_each_point_once_and_can_be_extended(tmp_path):
    assert get_x_values(run_toy_search(tmp_path, *GRID, limit=1)) == [0.3]
    scheduler = open_scheduler(tmp_path, *GRID)
    scheduler.add_epoch(scheduler.start_next().key, {"val/score": 7.0})
    resumed = run_toy_search(tmp_path, *GRID)
    assert get_x_values(resumed) == [0.1, 0.2] and resumed[0].curve[0] == {"val/score": 7.0}
    assert run_toy_search(tmp_path, *GRID) == []
    assert get_x_values(run_toy_search(tmp_path, *GRID, "params.x=[0.4, 0.1]")) == [0.4]
    assert [t.spec.seed for t in run_toy_search(tmp_path, *GRID, "seeds=2")] == [1, 1, 1]
    storage = StudyReader(tmp_path, read_manifest(tmp_path)).storage
    study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
    assert study.best_params == {"x": 0.3} and len(study.trials) == 7


def test_trial_can_have_any_fold_seed_and_max_epochs(tmp_path):
    sweep = prepare_toy_sweep(*GRID)
    runs = [(0, 0, 5), (1, 0, 5), (0, 9, 5), (0, 0, 2)]
    specs = [TrialSpec(sweep.plan.baseline, fold, seed, Fidelity(n)) for fold, seed, n in runs]

    def create_scheduler():
        strategy = make_listed_strategy(sweep.plan.search_space, specs)
        return Scheduler(StudyWriter(tmp_path, sweep.manifest), strategy)

    assert create_scheduler().count_remaining() == RemainingWork(trials=4, epochs=17)
    scheduler = create_scheduler()
    started = [scheduler.start_next() for _ in specs]
    assert [trial.spec for trial in started] == specs and scheduler.start_next() is None
    assert len({trial.key for trial in started}) == 4


def test_short_trial_is_not_ranked_with_full_trials(tmp_path):
    run_toy_search(tmp_path, *GRID)
    sweep, manifest = prepare_toy_sweep(*GRID), read_manifest(tmp_path)
    spec = TrialSpec(sweep.plan.listed[1], 0, 0, Fidelity(1))
    scheduler = Scheduler(
        StudyWriter(tmp_path, manifest), make_listed_strategy(sweep.plan.search_space, [spec])
    )
    key = scheduler.start_next().key
    scheduler.add_epoch(key, {"val/score": 99.0})
    scheduler.end_trial(key, "complete")
    assert get_ranked_xs(tmp_path) == [0.3, 0.2, 0.1]


def test_remaining_counts_seeds_awaiting_pruner_only_in_upper_bound(tmp_path):
    scheduler = open_scheduler(tmp_path, "pruner=median", "trials=4", "seeds=3")
    scheduler.add_epoch(scheduler.start_next().key, {"val/score": 0.0})
    assert scheduler.count_remaining() == RemainingWork(4, 19)
    assert scheduler.count_remaining(upper_bound=True) == RemainingWork(12, 59)


def test_trial_that_lost_its_worker_runs_next(tmp_path):
    scheduler = open_scheduler(tmp_path, *GRID)
    first, second = scheduler.start_next(), scheduler.start_next()
    scheduler.requeue_trial(second.key)
    assert scheduler.start_next().key == second.key != first.key


def test_ranking_ignores_outlier_seed_and_incomplete_configuration(tmp_path):
    scores = {0.1: [0.99, 0.1, 0.1], 0.2: [0.5, 0.6, 0.7], 0.3: [1.0, 1.0, 1.0]}

    def get_metrics(spec, epoch):
        return {"val/score": scores[spec.configuration.params["x"]][spec.seed]}

    run_toy_search(tmp_path, *GRID[:2], "seeds=3", metrics=get_metrics, limit=8)
    assert get_ranked_xs(tmp_path) == [0.2, 0.1]


def test_retried_trial_keeps_number_and_reaches_sampler(tmp_path):
    sets = "sampler=tpe", "trials=2"
    scheduler = open_scheduler(tmp_path, *sets)
    failed = scheduler.end_trial(scheduler.start_next().key, "failed", "boom")
    assert len(run_toy_search(tmp_path, *sets)) == 1 and not run_toy_search(tmp_path, *sets)
    [retried] = run_toy_search(tmp_path, *sets, retry_failed=True)
    assert (retried.number, retried.key, retried.state, retried.error) == (
        0,
        failed.key,
        "complete",
        "",
    )
    assert [trial.state for trial in read_trials(tmp_path)] == ["complete"] * 2
    sampler_trials = open_scheduler(tmp_path, *sets).strategy.sampler.study.trials
    assert retried.last["val/score"] in [trial.value for trial in sampler_trials]


@pytest.mark.parametrize(("trials", "slots", "waves"), [(3, 2, 1.5), (18, 8, 2.25), (4, 2, 2)])
def test_time_slicing_leaves_no_worker_idle_in_last_wave(tmp_path, trials, slots, waves):
    sets = "sampler=grid", f"params.x={list(range(trials))}", "epochs=16"
    scheduler = open_scheduler(tmp_path, *sets)
    round_count = move_count = 0
    while scheduler.count_remaining().trials:
        while len(scheduler.running) < slots and scheduler.start_next():
            pass
        for key, trial in list(scheduler.running.items()):
            if scheduler.add_epoch(key, compute_quadratic_metrics(trial.spec, 1)).epochs == 16:
                scheduler.end_trial(key, "complete")
            else:
                move_count += scheduler.try_preempt(key, slots)
        round_count += 1
    assert round_count <= 16 * waves + 3 and move_count <= 8 * trials
    assert [trial.epochs for trial in scheduler.list_trials()] == [16] * trials
