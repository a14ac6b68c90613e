import pytest

from analysis.findings import describe_effects, describe_identical_seeds, describe_noise
from harness.simulations.folds import simulate_fold_coverage
from harness.simulations.races_on_folds import NOISES
from harness.simulations.races_on_folds import simulate_race_coverage as simulate_races
from harness.synthetic_results import make_synthetic_results, make_trial_record


def test_single_seed_error_is_additive_model_residual():
    scores = {(0, 0): 0.0, (0, 1): 0.02, (1, 0): 1.0, (1, 1): 1.0}
    trials = [
        make_trial_record(str(p), y, params={"a": p[0], "b": p[1]}) for p, y in scores.items()
    ]
    results = make_synthetic_results(*trials, searched=["a", "b"])
    assert results.noise() is None
    assert describe_effects(results) == [
        "a = 1 gains +0.990 (+0.863 to +1.117) over 0.",
        "b makes no detectable difference (-0.117 to +0.137).",
    ]


def test_gain_is_paired_t_interval_over_common_folds():
    scores = {"a": [2.0, 12.0, 23.0, 99.0], "base": [1.0, 10.0, 20.0]}
    trials = [
        make_trial_record(n, y, fold=fold) for n in scores for fold, y in enumerate(scores[n])
    ]
    results = make_synthetic_results(*trials, folds=4, budget=7)
    gain = results.against_baseline().set_index("label").loc["a"]
    assert [gain["gain"], gain["high"]] == pytest.approx([2.0, 4.4841377])
    assert results.noise() == pytest.approx(0.5**0.5)


def test_fold_intervals_cover_true_effect():
    assert min(simulate_fold_coverage(3, 1, 0.02, 0.02, sweeps=10)) >= 0.9


def test_single_run_gain_uses_noise_of_other_runs():
    scores = {"a": [5.0], "base": [1.0, 2.0, 3.0]}
    trials = [make_trial_record(n, y, seed) for n in scores for seed, y in enumerate(scores[n])]
    gain = make_synthetic_results(*trials, budget=4).against_baseline().set_index("label").loc["a"]
    t_critical = 4.3026527
    assert [gain["gain"], gain["high"]] == pytest.approx([4.0, 4 + t_critical * 2**0.5])


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_race_on_folds_bounds_false_better_rate_and_covers_true_effects(noise):
    """The count of false `better` verdicts is binomial, and the simulation has a fixed seed.

    At most 8 in 117 has probability 0.954 at the documented rate of 4%, and under 0.05 at 12%.
    No smaller `sweep_count` keeps both error probabilities under 5%.
    """
    sweep_count, max_better_count = 117, 8
    rates = simulate_races(noise, 0.0, sweep_count)
    assert round(rates["better"] * sweep_count) <= max_better_count
    assert rates["effects"] >= 0.9
    assert rates["gains"] >= 0.9


@pytest.mark.parametrize("budget", [None, 9])
def test_identical_seeds_measure_no_noise(budget):
    scores = {"a": 0.7, "base": 0.1}
    trials = [
        make_trial_record(n, y, seed, params={"x": y})
        for n, y in scores.items()
        for seed in range(3)
    ]
    results = make_synthetic_results(*trials, searched=["x"], seeds=[0, 1, 2], budget=budget)
    assert describe_noise(results) is None
    assert "context.seed" in describe_identical_seeds(results)
    assert results.effects()["low"].isna().all()
    assert results.against_baseline()["low"].isna().all()


def test_different_seeds_give_no_warning():
    results = make_synthetic_results(
        make_trial_record("a", 1.0, 0), make_trial_record("a", 2.0, 1), seeds=[0, 1]
    )
    assert describe_identical_seeds(results) is None
