"""Simulated searches and confirmations, in which the true difference is known.

A search runs 18 configurations on one seed. Its best 3 and the baseline are rerun on 5 new seeds.
The winner is selected on 14 validation patients, and the same models are scored on test patients.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr

from analysis.statistics import Scored, compare_scores, compute_jackknife

CONFIGURATIONS, TOP, VALIDATION, SLICES = 18, 3, 14, 20


@dataclass(frozen=True)
class NoiseModel:
    """Standard deviations of the noise in a score, apart from the patient's difficulty."""

    seed: float  # per training run, the same for all patients
    patient: float  # the interaction of configuration and patient
    residual: float
    skewed: bool = False  # a few patients have very low scores
    auc: bool = False  # the score is an AUC over slices, and the noise shifts the class separation

    def noise(self, rng, *shape):
        return 1 - rng.exponential(size=shape) if self.skewed else rng.standard_normal(shape)

    def truth(self, effect):
        spread = np.sqrt(2 + self.seed**2 + self.patient**2 + self.residual**2 + 0.3**2)
        return ndtr((1.5 + effect) / spread) - ndtr(1.5 / spread) if self.auc else effect


NOISE_MODELS = {
    "seeds dominate": NoiseModel(0.02, 0.005, 0.01),
    "patients dominate": NoiseModel(0.002, 0.03, 0.01),
    "mixed and skewed": NoiseModel(0.008, 0.015, 0.02, skewed=True),
    "AUC of slices": NoiseModel(0.15, 0.2, 0.2, auc=True),
}


def simulate_sweep(rng, world, patients, effect, seeds):
    """Return the estimated difference (None if the baseline was selected) and the true one."""
    means = np.r_[0, effect, np.zeros(CONFIGURATIONS - 1)]  # the baseline comes first
    interactions = world.patient * world.noise(rng, len(means), 1, VALIDATION)

    def sample_validation_scores(indices, runs):
        run_means = means[indices, None, None] + world.seed * rng.standard_normal(
            (len(indices), runs, 1)
        )
        scores = (
            run_means
            + interactions[indices]
            + world.residual * world.noise(rng, len(indices), runs, VALIDATION)
        )
        return scores.mean(axis=(1, 2)), run_means

    searched = sample_validation_scores(np.arange(1, len(means)), 1)[0]
    finalists = np.r_[0, 1 + np.argsort(-searched)[:TOP]]
    scores, run_means = sample_validation_scores(finalists, seeds)
    if not (winner := scores.argmax()):
        return None, 0.0
    difficulty = (0.3 if world.auc else 0.05) * rng.standard_normal(patients)
    labels = rng.random((patients, SLICES)) < 0.7

    def sample_test_scores(finalist):
        expected_scores = (
            run_means[finalist] + difficulty + world.patient * world.noise(rng, patients)
        )
        quality = expected_scores + world.residual * world.noise(rng, seeds, patients)
        return [_score_auc(rng, run, labels) if world.auc else _score_mean(run) for run in quality]

    return compare_scores(
        sample_test_scores(winner), sample_test_scores(0), candidate_count=TOP
    ), world.truth(means[finalists[winner]])


def _score_mean(scores):
    return Scored(scores.mean(), dict(enumerate((scores.sum() - scores) / (len(scores) - 1))))


def _score_auc(rng, separation, labels):
    scores = (1.5 + separation[:, None]) * labels + rng.standard_normal(labels.shape)
    value = (scores[labels][:, None] > scores[~labels]).mean()
    patients = np.repeat(np.arange(len(labels)), SLICES)
    rows = pd.DataFrame({"patient": patients, "label": labels.ravel(), "score": scores.ravel()})
    return compute_jackknife(value, "auc", rows, None)


def simulate_confirmations(world, patients, effect=0.0, sweeps=1000, seeds=5):
    """Return the fraction of `better` verdicts, and the coverage where a candidate was selected."""
    rng = np.random.default_rng(0)
    runs = (simulate_sweep(rng, world, patients, effect, seeds) for _ in range(sweeps))
    tested = [(difference, truth) for difference, truth in runs if difference]
    better = sum(difference.verdict == "better" for difference, _ in tested) / sweeps
    return better, np.mean([d.low <= truth <= d.high for d, truth in tested])
