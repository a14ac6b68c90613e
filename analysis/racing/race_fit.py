"""The state of a race, in terms that depend on neither the scores' unit nor the worst scores.

`analysis.racing.estimates` assumes normal terms, so one exploded loss would inflate every variance.
It is therefore fitted to the candidates alone, in units of their range. These are not candidates:

- The worst configuration, which is last in every comparison. Only that fact is used and never its
  scores, so making them worse changes nothing.
- Configurations with an outlying run. They are excluded while that run is an outlier.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from analysis.racing.estimates import Estimates, estimate_scores
from analysis.racing.outliers import Run, Scores, find_worst, group_by_block, remove_outliers

TIE_TOLERANCE = 1e-6  # for results of the fit, which have no unit


@dataclass(frozen=True)
class RaceFit:
    """The order of a race's configurations, and the uncertainty of that order."""

    estimates: Estimates  # of the candidates, in units of their range
    order: list[Hashable]  # the candidates by estimate, then the outliers, then the worst
    chances: dict[Hashable, float]  # for all but the first: P(true score beats the first's)
    worst: Hashable | None


def fit_race(scores: Scores, baseline: Hashable | None, pending: Sequence[Run] = ()) -> RaceFit:
    """Order the configurations. Higher `scores` are better, and `pending` runs have none yet.

    `baseline` wins a tie. Other ties, and the outliers, keep their order in `scores`.
    """
    worst = find_worst(scores)
    others = {run: score for run, score in scores.items() if run[0] != worst}
    deficits = remove_outliers(others)
    unit = max(deficits.values())
    candidates = {run[0] for run in deficits}
    estimates = estimate_scores(
        list(deficits),
        [-deficit / (unit or 1.0) for deficit in deficits.values()],
        [run for run in pending if run[0] in candidates],
    )
    names, effects = estimates.configurations, estimates.effects
    first, *other_indices = _sort_by_effect(estimates, baseline)
    deviations = estimates.compute_gap_deviations(first)
    chances = {
        names[index]: NormalDist().cdf((effects[index] - effects[first]) / deviations[index])
        for index in other_indices
    }
    chances |= {run[0]: 0.0 for run in others if run[0] not in candidates}
    if worst is not None:
        gap_deviation = unit * math.sqrt(2 * estimates.noise)
        chances[worst] = _compute_worst_probability_bound(
            scores, worst, names[first], gap_deviation
        )
    return RaceFit(estimates, [names[first], *chances], chances, worst)


def _sort_by_effect(estimates: Estimates, baseline: Hashable | None) -> list[int]:
    """Return the indices of the configurations, best first."""
    effects, names = estimates.effects.tolist(), estimates.configurations
    levels, level = {}, math.inf
    for index in sorted(range(len(names)), key=lambda index: -effects[index]):
        if level - effects[index] > TIE_TOLERANCE:
            level = effects[index]
        levels[index] = level
    return sorted(levels, key=lambda index: (-levels[index], names[index] != baseline, index))


def _compute_worst_probability_bound(
    scores: Scores, worst: Hashable, leader: Hashable, gap_deviation: float
) -> float:
    """Return an upper bound on the probability that `worst` is better than `leader`.

    It does not use the scores of `worst`, and is the smaller of two bounds: a sign test on its last
    ranks, and the probability that it would have with the second-lowest score of a block.
    `gap_deviation` is the standard deviation of the difference between two runs.
    """
    by_rank = by_gap = 0.5
    for block in group_by_block(scores):
        if worst not in block:
            continue
        by_rank /= len(block)
        if leader in block:
            gap = block[leader] - min(score for name, score in block.items() if name != worst)
            if gap > 0:
                by_gap = min(by_gap, NormalDist().cdf(-gap / gap_deviation) if gap_deviation else 0)
    return min(by_rank, by_gap)
