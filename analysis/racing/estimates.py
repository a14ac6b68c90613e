"""Estimates of configurations' true scores, when they have trained on unequal folds and seeds.

The model is score = fold + configuration + seed + noise, where a seed's effect belongs to one fold.
Folds are fixed effects, so configurations are compared in pairs on the same patients. The other
terms are normal, with variances fitted by EM, so a score from one lucky run is shrunk most.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from analysis.racing.outliers import Run

_EM_STEPS = 25
_PRIOR_WEIGHT = 1.0  # in observations; it keeps a variance from collapsing on a few runs


@dataclass(frozen=True)
class Estimates:
    configurations: list[Hashable]
    effects: np.ndarray  # (configurations,), in the score's unit
    covariance: np.ndarray  # of the effects
    noise: float  # the variance of one run

    def compute_gap_deviations(self, index: int) -> np.ndarray:
        """Return the standard deviation of each effect's difference from the one at `index`."""
        variances = np.diag(self.covariance)
        return np.sqrt(np.maximum(variances + variances[index] - 2 * self.covariance[index], 0))


def estimate_scores(
    runs: Sequence[Run], scores: Sequence[float], pending: Sequence[Run] = ()
) -> Estimates:
    """Fit the model to `scores`, which has a value for each of `runs`.

    `pending` runs have no score yet, and count only towards the covariance.
    """
    all_runs = [*runs, *pending]
    terms: list[list[Hashable]] = [
        [run[0] for run in all_runs],
        [run[1:] for run in all_runs],
        [run[1] for run in all_runs],
    ]
    levels = [list(dict.fromkeys(term)) for term in terms]
    design = np.hstack(
        [
            _encode_indicators(term, term_levels)
            for term, term_levels in zip(terms, levels, strict=True)
        ]
    )
    configurations, seeds = slice(len(levels[0])), slice(len(levels[0]), -len(levels[2]))
    x, y = design[: len(runs)], np.array(scores, float)

    # In units of the standard deviation within folds. The terms start with equal variances.
    folds = x[:, seeds.stop :]
    y = y - folds @ (y @ folds / np.maximum(folds.sum(axis=0), 1))
    unit = float(y.std()) or 1.0
    y, gram, initial_variance = y / unit, x.T @ x, 1 / 3
    noise, precision = initial_variance, np.full(len(gram), 1e-6)
    precision[: seeds.stop] = 1 / initial_variance
    for _ in range(_EM_STEPS):
        covariance = np.linalg.inv(gram / noise + np.diag(precision))
        effects = covariance @ (x.T @ y) / noise
        squares = effects**2 + np.diag(covariance)
        for term in (configurations, seeds):
            total = squares[term].sum() + _PRIOR_WEIGHT * initial_variance
            precision[term] = (len(squares[term]) + _PRIOR_WEIGHT) / total
        residual = ((y - x @ effects) ** 2).sum() + (gram * covariance).sum()
        noise = (residual + _PRIOR_WEIGHT * initial_variance) / (len(y) + _PRIOR_WEIGHT)
    covariance = np.linalg.inv(design.T @ design / noise + np.diag(precision))
    return Estimates(
        levels[0],
        unit * effects[configurations],
        unit**2 * covariance[configurations, configurations],
        unit**2 * noise,
    )


def _encode_indicators(values: Sequence[Hashable], levels: Sequence[Hashable]) -> np.ndarray:
    """Return the one-hot encoding of `values`, with shape (values, levels)."""
    indices = {level: index for index, level in enumerate(levels)}
    return np.eye(len(levels))[[indices[value] for value in values]]
