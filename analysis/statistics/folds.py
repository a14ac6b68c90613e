"""The difference between two configurations that were cross-validated on the same folds.

Two intervals are computed, and the wider one is used. The interval over folds includes all
variation between folds, and with one seed only it includes the noise of training. A few folds may
agree by chance, so the interval over patients and seeds, with each seed's folds pooled, sets the
minimum width.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from analysis.statistics.comparison import ALPHA, Difference, compare_scores, has_same_patients
from analysis.statistics.jackknife import Scored, compute_jackknife, pool_folds

FoldSeed = tuple[int, int]  # a fold and a seed


@dataclass(frozen=True, eq=False)
class Run:
    """One training's score, with the rows of its validation patients, which may be none."""

    value: float
    rows: pd.DataFrame


@dataclass(frozen=True)
class CrossValidated:
    """A configuration's score over its folds and seeds."""

    value: float
    without_fold: list[float]  # the score with each fold left out; empty for one fold
    seeds: list[Scored]  # of each seed that has every fold, with the folds' rows pooled


def pool_runs(
    runs: Mapping[FoldSeed, Run], metric: str, pooling: Mapping[str, Any] | None
) -> CrossValidated:
    """Pool a configuration's `runs` as the ranking does, so that every patient counts once.

    The score is the mean over folds plus a correction: the pooled score minus the mean over folds,
    averaged over the seeds that have every fold.
    """
    by_seed: dict[int, dict[int, Run]] = defaultdict(dict)
    for (fold, seed), run in sorted(runs.items()):
        by_seed[seed][fold] = run
    folds = sorted({fold for fold, _ in runs})
    seeds = [by_seed[seed] for seed in sorted(by_seed)]
    fold_means = _compute_jackknife_means(
        [
            _compute_mean([runs_by_fold[f].value for runs_by_fold in seeds if f in runs_by_fold])
            for f in folds
        ]
    )
    pooled, corrections = [], []
    for runs_by_fold in seeds:
        if len(runs_by_fold) == len(folds):
            scored, correction = _pool_seed(list(runs_by_fold.values()), metric, pooling)
            pooled.append(scored)
            corrections.append(correction)
    value, *without_fold = fold_means + np.mean(corrections, axis=0) if corrections else fold_means
    return CrossValidated(float(value), without_fold, pooled)


def compare_on_folds(
    chosen: CrossValidated, other: CrossValidated, sign: int = 1, candidate_count: int = 1
) -> Difference:
    """Return `chosen` minus `other`, times `sign`. Both must have the same folds and seeds.

    `candidate_count` is as in `compare_scores`. On one fold, there is no interval unless every run
    has the same patients, since one over seeds alone would be too narrow.
    """
    mean, fold_count = sign * (chosen.value - other.value), len(chosen.without_fold)
    pooled = Difference(mean, None, None, 0)
    chosen_seeds, other_seeds = chosen.seeds, other.seeds
    if all(run == runs[0] for runs in (chosen_seeds, other_seeds) for run in runs):
        chosen_seeds, other_seeds = (
            chosen_seeds[:1],
            other_seeds[:1],
        )  # identical seeds measure no noise
    if has_same_patients([*chosen_seeds, *other_seeds]):
        pooled = compare_scores(
            chosen_seeds, other_seeds, sign, candidate_count, min_degrees_of_freedom=fold_count - 1
        )
    if not fold_count:
        return pooled
    left_out = [a - b for a, b in zip(chosen.without_fold, other.without_fold, strict=True)]
    if not np.isfinite([mean, *left_out]).all():
        return Difference(mean, None, None, 0)
    variance = (fold_count - 1) * np.var(left_out)  # the jackknife's
    half_width = float(stdtrit(fold_count - 1, 1 - ALPHA / 2 / candidate_count)) * math.sqrt(
        variance
    )
    if pooled.high is not None:
        half_width = max(half_width, pooled.high - pooled.mean)
    return Difference(mean, mean - half_width, mean + half_width, pooled.patients)


def _pool_seed(
    runs: list[Run], metric: str, pooling: Mapping[str, Any] | None
) -> tuple[Scored, np.ndarray]:
    """Return one seed's pooled score, and the correction to its `_compute_jackknife_means`."""
    if len(runs) == 1:
        return compute_jackknife(runs[0].value, metric, runs[0].rows, pooling), np.zeros(1)
    values, parts = [run.value for run in runs], [run.rows for run in runs]
    fold_means = _compute_jackknife_means(values)
    value = pool_folds(values, metric, parts, pooling)
    if value is None or not math.isfinite(value):
        return Scored(float(fold_means[0])), np.zeros_like(fold_means)
    rows = pd.concat(parts, ignore_index=True)
    fold_of_row = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    without = compute_jackknife(value, metric, rows.assign(patient=fold_of_row), pooling).without
    pooled = np.array([value, *(without[str(fold)] for fold in range(len(parts)))])
    return compute_jackknife(value, metric, rows, pooling), pooled - fold_means


def _compute_jackknife_means(values: list[float]) -> np.ndarray:
    """Return the mean of the folds' values, then the mean without each, if there are several."""
    others = [values[:index] + values[index + 1 :] for index in range(len(values))]
    return np.array([_compute_mean(part) for part in [values, *others] if part])


def _compute_mean(values: list[float]) -> float:
    return sum(values) / len(values)  # fmean would raise for inf and -inf together
