"""The noise between the runs of one configuration, pooled over a sweep."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from analysis.statistics.comparison import ALPHA, Difference


@dataclass(frozen=True)
class Noise:
    deviation: float
    degrees_of_freedom: int


def estimate_replicate_noise(
    configurations: Sequence[Hashable], folds: Sequence[int], scores: Sequence[float]
) -> Noise | None:
    """Return the standard deviation of one run, or None if there are too few replicates.

    A fold effect that all configurations share is excluded, since it cancels in a comparison. If no
    score depends on the seed, each configuration counts once for each fold.
    """
    runs = pd.DataFrame({"configuration": configurations, "fold": folds, "score": scores})
    if runs.groupby(["configuration", "fold"])["score"].nunique().max() == 1:
        runs = runs.drop_duplicates()
    table = pd.get_dummies(runs["fold"], dtype=float).assign(score=runs["score"])
    groups = table.groupby(runs["configuration"])
    centred = (table - groups.transform("mean")).to_numpy()
    x, y = centred[:, :-1], centred[:, -1]
    fitted, _, rank, _ = np.linalg.lstsq(x, y, rcond=1e-9)
    degrees_of_freedom = int(len(y) - groups.ngroups - rank)
    if degrees_of_freedom < 1:
        return None
    return Noise(math.sqrt(((y - x @ fitted) ** 2).sum() / degrees_of_freedom), degrees_of_freedom)


def add_noise_interval(
    mean: float, pair_count: int, first_pair: Difference, noise: Noise, candidate_count: int = 1
) -> Difference:
    """Return `mean` with an interval from `noise`, for too few pairs to estimate their variance.

    `mean` is over `pair_count` pairs of runs. `first_pair` is the first pair's difference, whose
    interval is over its patients alone. `candidate_count` is as in `compare_scores`.
    """
    if not math.isfinite(mean):
        return Difference(mean, None, None, 0)
    t = stdtrit(noise.degrees_of_freedom, 1 - ALPHA / 2 / candidate_count)
    patient_half_width = 0.0 if first_pair.high is None else first_pair.high - first_pair.mean
    half_width = math.hypot(t * noise.deviation * math.sqrt(2 / pair_count), patient_half_width)
    return Difference(mean, mean - half_width, mean + half_width, first_pair.patients)
