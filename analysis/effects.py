"""Fits the additive model to the ranking's replicates, to estimate each parameter's effect."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from analysis.ranking import RankedConfiguration, Replicate
from analysis.statistics import Scored
from analysis.statistics.design import make_design
from analysis.statistics.effects import estimate_effects

_COLUMNS = ["parameter", "level", "against", "gain", "low", "high"]


def build_effects_table(
    entries: Sequence[RankedConfiguration],
    configurations: pd.DataFrame,
    searched: Sequence[str],
    ranges: Collection[str],
    get_score: Callable[[Replicate], float],
    get_scored: Callable[[Replicate], Scored],
) -> pd.DataFrame:
    """Return a row for each effect.

    `configurations` has a row for each of `entries`, in the same order. `get_score` returns a
    replicate's score, signed so that higher is better, and `get_scored` its leave-one-patient-out
    scores.

    Only the folds and seeds that every configuration has are used, since a race gives additional
    runs to the configurations that scored well by chance, which would bias the effects.
    """
    order = np.argsort(configurations["trial"].to_numpy()).tolist()
    order = [
        i
        for i in order
        if np.isfinite([get_score(replicate) for replicate in entries[i].replicates]).all()
    ]
    rows = []
    if len(order) > 1:
        design = make_design(configurations.iloc[order], searched, ranges)
        runs = [{(r.fold, r.seed): r for r in entries[order[i]].replicates} for i in design.rows]
        fold_seeds = sorted(set.intersection(*map(set, runs)))
        # A seed that repeats another's scores in every configuration is not independent: drop it.
        by_scores = {
            (p[0], *(get_score(replicates[p]) for replicates in runs)): p
            for p in reversed(fold_seeds)
        }
        fold_seeds = sorted(by_scores.values())
        if fold_seeds and design.terms:
            scores = np.array(
                [
                    [get_score(replicates[fold_seed]) for fold_seed in fold_seeds]
                    for replicates in runs
                ]
            )
            effects = estimate_effects(
                design, fold_seeds, scores, lambda i, p: get_scored(runs[i][p])
            )
            rows = [
                (term.parameter, term.level, term.against, effect.mean, effect.low, effect.high)
                for term, effect in effects.items()
            ]
    return pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS[3:], float))
