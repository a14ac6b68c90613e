import numpy as np
import pytest
from scipy import stats

from analysis.statistics import Scored
from analysis.statistics.absolute import WideInterval, compute_score_interval
from analysis.statistics.comparison import Bounds

PATIENT_DISTRIBUTIONS = {  # each with a mean of 0
    "normal": lambda rng, n: rng.standard_normal(n),
    "exponential": lambda rng, n: 1 - rng.exponential(size=n),
    "lognormal": lambda rng, n: rng.lognormal(size=n) - np.exp(0.5),
}


def make_scored(scores):
    return Scored(scores.mean(), dict(enumerate((scores.sum() - scores) / (len(scores) - 1))))


def compute_coverage(shape, patient_count, seed_count, seed_std, repeat_count=1500):
    """Return the fraction of intervals that contain 0, for the best of four configurations."""
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(repeat_count):
        seed_effects = max(seed_std * rng.standard_normal((4, seed_count, 1)), key=np.mean)
        scores = (
            seed_effects
            + PATIENT_DISTRIBUTIONS[shape](rng, patient_count)
            + 0.1 * rng.normal(size=(seed_count, patient_count))
        )
        low, high = compute_score_interval([make_scored(run) for run in scores], candidate_count=4)
        covered_count += low <= 0 <= high
    return covered_count / repeat_count


@pytest.mark.slow
@pytest.mark.parametrize("shape", PATIENT_DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("patient_count", "seed_count", "seed_std"),
    [(10, 1, 0), (30, 1, 0), (10, 5, 0.1), (30, 5, 5), (10, 2, 5)],
)
def test_score_interval_covers_true_mean(shape, patient_count, seed_count, seed_std):
    assert compute_coverage(shape, patient_count, seed_count, seed_std) >= 0.93


@pytest.mark.parametrize("scores", [np.arange(9.0), np.full(12, 0.7)])
def test_score_interval_is_none_for_few_or_equal_patients(scores):
    assert compute_score_interval([make_scored(scores)]) is None


@pytest.mark.parametrize("maximum", [1, 100])
@pytest.mark.parametrize("correct_count", [0, 1, 4, 10])
def test_binary_scores_get_the_exact_binomial_interval(correct_count, maximum):
    run = make_scored(maximum * (np.arange(10) < correct_count))
    expected = maximum * np.array(stats.binomtest(correct_count, 10).proportion_ci())
    assert compute_score_interval([run], 1, Bounds(0, maximum), is_mean=True) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("bounds", [Bounds(low=0), Bounds(0, 450)])
def test_distance_with_two_dissimilar_seeds_has_no_interval(bounds):
    runs = [make_scored(mean + np.arange(12.0)) for mean in (200, 400)]
    assert compute_score_interval(runs, 4, bounds) is WideInterval.SEEDS


def test_interval_that_spans_the_bounds_is_withheld():
    runs = [make_scored(1.0 * (np.arange(10) < correct_count)) for correct_count in (4, 6)]
    assert compute_score_interval(runs, 4, Bounds(0, 1)) is WideInterval.SEEDS


@pytest.mark.parametrize("shape", [(0.2, 0.2), (0.8, 0.3), (8, 1)])
def test_bounded_interval_covers_the_mean(shape):
    samples = np.random.default_rng(0).beta(*shape, (400, 10))
    intervals = np.array(
        [compute_score_interval([make_scored(s)], 1, Bounds(0, 1), True) for s in samples]
    )
    expected = shape[0] / sum(shape)
    assert np.mean((intervals[:, 0] <= expected) & (expected <= intervals[:, 1])) >= 0.93
