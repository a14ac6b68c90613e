import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from analysis.statistics import Difference, Scored, compare_scores, compute_jackknife
from analysis.statistics.comparison import Bounds, limit_difference
from harness.simulations.confirmation import NOISE_MODELS, simulate_confirmations


def make_runs(table):
    """Return one `Scored` for each row of `table`, whose shape is (seeds, patients)."""
    patients = [f"p{i}" for i in range(table.shape[1])]
    return [
        compute_jackknife(
            r.mean(), "val/dice", pd.DataFrame({"patient": patients, "dice": r}), None
        )
        for r in table
    ]


def test_compare_single_seed_gives_paired_t_interval_over_patients():
    a, b = np.random.default_rng(0).random((2, 1, 12))
    difference = compare_scores(make_runs(a), make_runs(b))
    expected = stats.ttest_rel(a[0], b[0]).confidence_interval()
    assert (difference.low, difference.high) == pytest.approx(expected)
    assert compare_scores(make_runs(a), make_runs(b), sign=-1).high == pytest.approx(-expected.low)


def test_compare_without_patients_gives_bonferroni_t_interval_over_seeds():
    a, b = np.random.default_rng(0).random((2, 5))
    difference = compare_scores(list(map(Scored, a)), list(map(Scored, b)), candidate_count=4)
    expected = stats.ttest_rel(a, b).confidence_interval(1 - 0.05 / 4)
    assert (difference.low, difference.high, difference.patients) == pytest.approx((*expected, 0))


def test_compare_with_seeds_and_patients_matches_anova():
    rng = np.random.default_rng(1)
    d = rng.normal(size=(4, 1)) + 3 * rng.normal(size=9) + rng.normal(size=(4, 9))
    by_seed, by_patient = 9 * d.mean(axis=1).var(ddof=1), 4 * d.mean(axis=0).var(ddof=1)
    residual = ((d - d.mean(axis=0) - d.mean(axis=1)[:, None] + d.mean()) ** 2).sum() / (3 * 8)
    total = by_seed + by_patient - residual
    degrees_of_freedom = total**2 / (by_seed**2 / 3 + (by_patient - residual) ** 2 / 8)
    half_width = stats.t.ppf(0.975, degrees_of_freedom) * math.sqrt(total / 36)
    assert compare_scores(make_runs(d), make_runs(0 * d)).high == pytest.approx(
        d.mean() + half_width
    )


@pytest.mark.parametrize(
    ("candidate_runs", "baseline_runs", "patients"),
    [
        ([Scored(1)], [Scored(0)], 0),
        (make_runs(np.ones((3, 1))), make_runs(np.zeros((3, 1))), 1),
        ([Scored(1, {"a": 1, "b": math.nan})], [Scored(0, {"a": 0, "b": 0})], 2),
    ],
    ids=["one bare score", "one patient", "undefined without a patient"],
)
def test_compare_has_no_interval_without_noise_estimate(candidate_runs, baseline_runs, patients):
    difference = compare_scores(candidate_runs, baseline_runs)
    assert difference == Difference(1.0, None, None, patients)
    assert difference.verdict == "no_detectable_difference"


@pytest.mark.parametrize("other_scores", [{"c": 0, "d": 1}, {"a": 0, "b": 1, "c": 2}, {}])
def test_compare_rejects_runs_on_different_patients(other_scores):
    first = Scored(1, {"a": 0, "b": 1})
    with pytest.raises(ValueError, match="not all scored on the same patients"):
        compare_scores([first, Scored(2, other_scores)], [first, Scored(0, other_scores)])


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.1, 0.3, "better"), (-0.3, -0.1, "worse"), (0.0, 0.3, "no_detectable_difference")],
)
def test_verdict_follows_interval(low, high, verdict):
    assert Difference((low + high) / 2, low, high, 10).verdict == verdict


@pytest.mark.parametrize("patients", [10, 50])
@pytest.mark.parametrize(
    "world",
    [pytest.param(n, marks=pytest.mark.slow) if w.auc else n for n, w in NOISE_MODELS.items()],
)
def test_equal_configurations_are_rarely_called_better(world, patients):
    better_rate, coverage = simulate_confirmations(NOISE_MODELS[world], patients)
    assert better_rate <= 0.05
    assert coverage >= 0.93


def test_compare_detects_true_effect():
    assert (
        simulate_confirmations(NOISE_MODELS["mixed and skewed"], 50, effect=0.04, sweeps=200)[0]
        > 0.8
    )


@pytest.mark.parametrize(
    ("interval", "bounds", "expected"),
    [
        ((0.2, 1.4), Bounds(0, 1), (0.2, 1)),
        ((-3, 4), Bounds(0, 1), (None, None)),
        ((-5000, 5100), Bounds(low=0), (None, None)),
        ((-50, 500), Bounds(low=0), (-50, 500)),
        ((-5000, 5100), Bounds(), (-5000, 5100)),
    ],
)
def test_difference_is_limited_to_possible_values(interval, bounds, expected):
    difference = Difference(np.mean(interval), *interval, 10)
    limited = limit_difference(difference, bounds, largest_score=300)
    assert (limited.low, limited.high) == expected
    assert limited.verdict == difference.verdict
