"""Simulated races on folds, followed by confirmations, in which the true scores are known.

The real scheduler races a 2 x 3 x 3 grid, and the real `Results` computes the report's intervals.
The best 3 and the baseline are then rerun on 5 new seeds, each on the next fold.
"""

from dataclasses import dataclass

import numpy as np

from analysis.statistics import Scored, compare_scores
from harness.simulations.racing import CONFIGURATIONS, prepare_grid, run_selection
from harness.synthetic_results import make_synthetic_results, make_trial_record

FOLDS, PATIENTS_PER_FOLD, TEST_PATIENTS, BUDGET, TOP, RERUNS = 4, 7, 10, 54, 3, 5
LEVELS = np.array(list(np.ndindex(2, 3, 3)))  # (configurations, parameters)


@dataclass(frozen=True)
class Noise:
    """Standard deviations of the noise in a score, apart from the patient's difficulty."""

    training: float  # per training run, the same for all patients
    patient: float  # the interaction of configuration and patient


NOISES = {"training": Noise(0.02, 0.005), "patients": Noise(0.003, 0.04)}


class SimulatedCohort:
    def __init__(self, rng, noise, effect):
        """The second level of the first parameter gains `effect`. The baseline has the first."""
        self.rng, self.noise, self.truth = rng, noise, effect * LEVELS[:, 0]
        self.validation, self.test = (
            self._sample_patients(FOLDS * PATIENTS_PER_FOLD),
            self._sample_patients(TEST_PATIENTS),
        )

    def _sample_patients(self, count):
        """Return the expected scores, (configurations, patients)."""
        # Configurations with the same level of a parameter have correlated interactions.
        by_level = self.rng.standard_normal((3, 3, count))[np.arange(3), LEVELS].sum(axis=1)
        interactions = (by_level + self.rng.standard_normal((CONFIGURATIONS, count))) / 2
        difficulty = 0.05 * self.rng.standard_normal(count)
        return self.truth[:, None] + difficulty + self.noise.patient * interactions

    def train(self, runs):
        """Return validation and test scores, each (configurations, runs, patients)."""
        run_noise = self.noise.training * self.rng.standard_normal((CONFIGURATIONS, runs, 1))
        folds = self.validation.reshape(CONFIGURATIONS, FOLDS, PATIENTS_PER_FOLD)
        expected = folds[:, np.arange(runs) % FOLDS] + run_noise, self.test[:, None] + run_noise
        return [scores + 0.01 * self.rng.standard_normal(scores.shape) for scores in expected]


def simulate_race(world, racing):
    scores, _ = world.train(BUDGET)
    records = []
    for raced_trial in run_selection(racing, scores.mean(axis=2))[0]:
        n, fold, seed = (
            raced_trial.configuration.params["n"],
            raced_trial.spec.fold,
            raced_trial.spec.seed,
        )
        run_scores = scores[n, seed * FOLDS + fold]
        rows = "patient,score\n" + "\n".join(f"{fold}-{p},{s}" for p, s in enumerate(run_scores))
        params, files = dict(zip("abc", LEVELS[n], strict=True)), {"patients.csv": rows.encode()}
        label = str(n or "base")
        records.append(
            make_trial_record(label, run_scores.mean(), seed, params=params, files=files, fold=fold)
        )
    return make_synthetic_results(*records, searched=list("abc"), folds=FOLDS, budget=BUDGET)


def simulate_confirmation(world, candidates):
    """Return the chosen configuration, and its difference from the baseline on test patients."""
    validation, test = world.train(RERUNS)
    chosen = max([0, *candidates], key=lambda n: validation[n].mean())

    def score_runs(runs):
        return [Scored(s.mean(), dict(enumerate((s.sum() - s) / (len(s) - 1)))) for s in runs]

    return chosen, compare_scores(
        score_runs(test[chosen]), score_runs(test[0]), candidate_count=TOP
    )


def simulate_race_coverage(noise, effect, sweeps):
    """Return the fraction of `better` verdicts, and the coverage of each kind of interval."""
    rng, racing = np.random.default_rng(0), prepare_grid(f"budget={BUDGET}", folds=FOLDS)
    outcomes = {"better": [], "confirm": [], "effects": [], "gains": [], "leader's gain": []}
    for _ in range(sweeps):
        world = SimulatedCohort(rng, noise, effect)
        results = simulate_race(world, racing)
        gains = results.against_baseline().query("label != 'base'")
        covered = [
            r.low <= world.truth[int(r.label)] <= r.high for r in gains.dropna().itertuples()
        ]
        outcomes["gains"] += covered
        outcomes["leader's gain"] += covered[:1]
        for row in results.effects().itertuples():
            outcomes["effects"].append(row.low <= effect * (row.parameter == "a") <= row.high)
        chosen, difference = simulate_confirmation(
            world, [int(label) for label in gains["label"][:TOP]]
        )
        outcomes["better"].append(difference.verdict == "better")
        if chosen:
            outcomes["confirm"].append(difference.low <= world.truth[chosen] <= difference.high)
    return {name: np.mean(values) for name, values in outcomes.items()}
