"""Finds the configurations whose scores must not set the scale of a comparison.

Scores are compared only with each other, so no result depends on their unit or their offset.
In this module a higher score is better, and a block is one fold with one seed.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

Run = tuple[Hashable, int, int]  # a configuration, a fold and a seed
Scores = Mapping[Run, float]

_ROUNDING_ULPS = 4
# A gap marks an outlier if it exceeds the range of the better scores by a factor. The factor falls
# with their count, so that normal noise exceeds it in under 1% of races.
_TWO_SCORE_FACTOR, _MIN_FACTOR = 100.0, 3.0


def get_rounding_error(*values: float) -> float:
    """Return the largest difference that rounding explains in results computed from `values`."""
    return _ROUNDING_ULPS * math.ulp(max(map(abs, filter(math.isfinite, values)), default=0.0))


def group_by_block(scores: Scores) -> list[dict[Hashable, float]]:
    """Return the score of each configuration, for each block."""
    blocks: dict[tuple[int, int], dict[Hashable, float]] = defaultdict(dict)
    for (configuration, fold, seed), score in scores.items():
        blocks[fold, seed][configuration] = score
    return list(blocks.values())


def find_worst(scores: Scores) -> Hashable | None:
    """Return the configuration that is strictly last in each block that it shares, or None."""
    last: set[Hashable] = set()
    not_last: set[Hashable] = set()
    for block in group_by_block(scores):
        if len(block) > 1:
            lowest, *others = sorted(block, key=block.__getitem__)
            (last if block[lowest] < block[others[0]] else not_last).add(lowest)
            not_last.update(others)
    candidates = last - not_last
    return candidates.pop() if len(candidates) == 1 else None


def remove_outliers(scores: Scores) -> dict[Run, float]:
    """Return each run's deficit, without the configurations that have an outlying run.

    A deficit is the distance below the best score of the fold. The search for outliers starts at
    the best score, so they may be the majority. At least one configuration remains.
    """
    deficits = _compute_deficits(scores, by_seed=False)
    for limit in _find_limits(scores, deficits):
        adjusted = deficits | _compute_outlying_blocks(scores, deficits, limit)
        outlying_runs = [run for run, deficit in adjusted.items() if deficit > limit]
        outliers = {run[0] for run in outlying_runs}
        inliers = {run: deficit for run, deficit in adjusted.items() if run[0] not in outliers}
        if not inliers or limit < _MIN_FACTOR * statistics.median_high(
            deficits[run] for run in inliers
        ):
            continue  # `limit` is within the variation between seeds
        if {run[1] for run in outlying_runs} <= {
            run[1] for run in inliers
        }:  # folds differ in spread
            return inliers
    return deficits


def _compute_deficits(scores: Scores, by_seed: bool) -> dict[Run, float]:
    """Return each run's distance below the best of its fold or, with `by_seed`, of its block."""
    end = 3 if by_seed else 2
    best: dict[Hashable, float] = {}
    for run, score in scores.items():
        best[run[1:end]] = max(score, best.get(run[1:end], score))
    deficits = {}
    for run, score in scores.items():
        deficit = best[run[1:end]] - score
        deficits[run] = deficit if deficit > get_rounding_error(score) else 0.0
    return deficits


def _find_limits(scores: Scores, deficits: Scores) -> Iterator[float]:
    """Yield, in ascending order, the limits on a deficit that fall into an outlier's gap."""
    previous, gap_count = 0.0, 0
    for run in sorted(deficits, key=deficits.__getitem__):
        deficit = deficits[run]
        if deficit - previous <= get_rounding_error(scores[run], deficit):
            continue
        if gap_count:
            limit = previous * (1 + max(_MIN_FACTOR, _TWO_SCORE_FACTOR ** (1 / gap_count)))
            # Discrete scores can lie exactly on the limit, where rounding must not decide.
            if deficit > limit * (1 + 1e-6):
                yield limit * (1 + 1e-6)
        previous, gap_count = deficit, gap_count + 1


def _compute_outlying_blocks(scores: Scores, deficits: Scores, limit: float) -> dict[Run, float]:
    """Return the deficits within each block whose runs, two or more, are all beyond `limit`.

    The seed is then the cause, and the configurations that reached it must not be penalised.
    """
    blocks = defaultdict(list)
    for run in scores:
        blocks[run[1:]].append(run)
    outlying = {
        run: scores[run]
        for runs in blocks.values()
        if len(runs) > 1 and all(deficits[run] > limit for run in runs)
        for run in runs
    }
    return _compute_deficits(outlying, by_seed=True)
