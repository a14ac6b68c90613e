import numpy as np
import pytest

from analysis.racing.estimates import estimate_scores
from analysis.ranking import Replicate, rank_configurations


def test_estimate_recovers_effects_and_noise_despite_fold_offsets():
    rng, effects = np.random.default_rng(0), np.linspace(-1, 1, 12)
    runs = [(c, fold, seed) for c in range(12) for fold in range(4) for seed in range(5)]
    scores = [effects[c] + 50 * fold + rng.normal(0, 0.3) for c, fold, _ in runs]
    fit = estimate_scores(runs, scores)
    assert fit.effects == pytest.approx(effects, abs=0.2)
    assert fit.noise == pytest.approx(0.09, rel=0.2)
    assert fit.compute_gap_deviations(0)[1] == pytest.approx(0.3 * (2 / 20) ** 0.5, rel=0.15)
    assert (
        estimate_scores(runs, scores, [(0, 0, 9), (1, 0, 9)]).compute_gap_deviations(0)[1]
        < fit.compute_gap_deviations(0)[1]
    )


def test_rank_corrects_for_fold_difficulty():
    scores = {
        ("good", 0): 0.7,
        ("fair", 0): 0.6,
        ("poor", 0): 0.5,
        ("fair", 1): 0.95,
        ("poor", 1): 0.85,
    }
    runs = [Replicate(n, c, fold, 0, {"m": v}) for n, ((c, fold), v) in enumerate(scores.items())]
    ranking = rank_configurations(runs, {"m": "max"}, None, required=1, folds=2, racing=True)
    assert [entry.id for entry in ranking] == ["good", "fair", "poor"]
    assert [entry.compute_mean("m") for entry in ranking] == pytest.approx([0.7, 0.775, 0.675])
