"""Simulated grids on folds, in which the true gains and effects are known."""

from itertools import product

import numpy as np

from harness.synthetic_results import make_patient_files, make_synthetic_results, make_trial_record

PATIENTS = 6  # per fold


def simulate_grid(rng, folds, seeds, training, patient):
    """Return a 2 x 3 grid in which a = 1 gains 0.1.

    `training` and `patient` are the standard deviations per run and per patient.
    """
    interactions = patient * rng.standard_normal((folds, PATIENTS))
    trials = []
    for a, b, fold, seed in product(range(2), range(3), range(folds), range(seeds)):
        scores = a * (0.1 + interactions[fold]) + training * rng.standard_normal()
        scores += 0.05 * fold + 0.01 * rng.standard_normal(PATIENTS)
        rows = make_patient_files(*scores)["patients.csv"].replace(b"\np", b"\nf%d" % fold)
        label, params = f"{a} {b}" if a or b else "base", {"a": a, "b": b}
        files = {"patients.csv": rows}
        trials.append(
            make_trial_record(label, scores.mean(), seed, params=params, files=files, fold=fold)
        )
    return make_synthetic_results(
        *trials, searched=["a", "b"], seeds=list(range(seeds)), folds=folds
    )


def simulate_fold_coverage(folds, seeds, training, patient, sweeps):
    """Return the coverage of the gains over the baseline, and that of the effect of a."""
    rng, gains, effects = np.random.default_rng(0), [], []
    for _ in range(sweeps):
        results = simulate_grid(rng, folds, seeds, training, patient)
        for row in results.against_baseline().query("label != 'base'").itertuples():
            gains.append(row.low <= 0.1 * int(row.label[0]) <= row.high)
        effect = results.effects().iloc[0]
        effects.append(effect["low"] <= 0.1 <= effect["high"])
    return np.mean(gains), np.mean(effects)
