"""The ranking of a sweep's configurations, shared by the terminal, the report and `Results`.

It does not import pandas, so that `medsweep status` starts quickly.
"""

import math
import operator
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from analysis.racing.outliers import Scores, get_rounding_error
from analysis.student_t import compute_critical_value

Objective = Mapping[str, str]  # "max" or "min" for each metric, the main one first

MAX_ESTIMATED_CONFIGURATIONS = (
    200  # the maximum number of configurations that a race's model is fitted to
)
_SETTLED_PROBABILITY = (
    0.02  # the limit on the probability that any other configuration beats the first
)


@dataclass(frozen=True)
class Replicate:
    """One training of a configuration, on one fold and seed, with its final metrics."""

    trial: int
    configuration: str
    fold: int
    seed: int
    metrics: Mapping[str, float]
    # On the last of a seed's folds to complete: the objectives over the rows of all its folds.
    pooled: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class RankedConfiguration:
    """A configuration in the ranking, with the replicates that its scores come from."""

    id: str
    replicates: tuple[Replicate, ...]  # in the order of their trial numbers
    is_baseline: bool
    folds: int = 1  # of the sweep
    on_front: bool = False  # in the Pareto set, where there are several objectives
    chance_to_lead: float | None = None  # in a race: P(its true score beats the first's)

    def compute_mean(self, metric: str) -> float:
        """Return a metric's mean over seeds, with the rows of each seed's folds pooled.

        Where a seed lacks folds, each fold still counts once, with the mean of the seeds it has.
        """
        by_fold = defaultdict(list)
        for replicate in self.replicates:
            by_fold[replicate.fold if self.folds > 1 else 0].append(replicate.metrics[metric])
        unpooled_mean = _compute_mean([_compute_mean(values) for values in by_fold.values()])
        corrections = [
            pooled - fold_mean for pooled, fold_mean in self._list_complete_seed_scores(metric)
        ]
        return (
            unpooled_mean + _compute_mean(corrections)
            if corrections and math.isfinite(unpooled_mean)
            else unpooled_mean
        )

    def compute_half_width(self, metric: str) -> float | None:
        """Return half of the 95% interval of the mean over seeds, which is shown after ±.

        Returns None unless two seeds have every fold, and their values are finite and differ.
        """
        values = [pooled for pooled, _ in self._list_complete_seed_scores(metric)]
        if len(set(values)) < 2 or not all(map(math.isfinite, values)):
            return None
        return (
            compute_critical_value(len(values) - 1)
            * statistics.stdev(values)
            / math.sqrt(len(values))
        )

    def _list_complete_seed_scores(self, metric: str) -> list[tuple[float, float]]:
        """Return the pooled score, and the mean over folds, of each seed that has every fold."""
        by_seed = defaultdict(list)
        for replicate in self.replicates:
            by_seed[replicate.seed].append(replicate)
        scores = []
        for seed_replicates in by_seed.values():
            if len(seed_replicates) >= self.folds:
                fold_mean = _compute_mean(
                    [replicate.metrics[metric] for replicate in seed_replicates]
                )
                pooled = next(
                    (r.pooled[metric] for r in seed_replicates if metric in r.pooled), fold_mean
                )
                scores.append((pooled, fold_mean))
        return scores


def select_eligible_replicates(trials: Sequence[tuple[str, Replicate]]) -> list[Replicate]:
    """Return the complete trials of the configurations that have never diverged.

    `trials` has each trial's state and its replicate.
    """
    diverged = {replicate.configuration for state, replicate in trials if state == "diverged"}
    return [
        replicate
        for state, replicate in trials
        if state == "complete" and replicate.configuration not in diverged
    ]


def count_required_replicates(seed_count: int, fold_count: int, racing: bool) -> int:
    """Return the number of replicates that a configuration needs in order to be ranked.

    In a race, each of the first `seed_count` seeds is required on one fold only.
    """
    return seed_count if racing else seed_count * fold_count


def rank_configurations(
    replicates: Iterable[Replicate],
    objective: Objective,
    baseline: str | None,
    required: int,
    folds: int = 1,
    racing: bool = False,
) -> list[RankedConfiguration]:
    """Order configurations by their mean score, best first.

    A configuration is ranked once it has `required` replicates, so that it cannot win by chance on
    one seed. Any further replicates count too. The baseline wins a tie. With several objectives,
    the Pareto set comes first. If `racing`, configurations have unequal replicates and their means
    cannot be compared, so the order is that of `analysis.racing.race_fit`.
    """
    groups = defaultdict(list)
    for replicate in sorted(replicates, key=lambda replicate: replicate.trial):
        groups[replicate.configuration].append(replicate)
    ranking = [
        RankedConfiguration(id_, tuple(group), id_ == baseline, folds)
        for id_, group in groups.items()
        if len(group) >= required
    ]

    def get_entry_costs(entry: RankedConfiguration) -> list[float]:
        return _compute_costs(
            {metric: entry.compute_mean(metric) for metric in objective}, objective
        )

    ranking.sort(key=lambda entry: (get_entry_costs(entry), not entry.is_baseline))
    if len(objective) == 1:
        ranking = _order_ties(ranking, next(iter(objective)))
    if racing and len(ranking) > 1:
        return _order_by_estimate(ranking, objective, required)
    if len(objective) == 1:
        return ranking
    marks = mark_pareto_set([get_entry_costs(entry) for entry in ranking])
    ranking = [replace(entry, on_front=mark) for entry, mark in zip(ranking, marks, strict=True)]
    return sorted(ranking, key=lambda entry: not entry.on_front)


def is_settled(ranking: Sequence[RankedConfiguration]) -> bool:
    """Return whether a race has a clear winner, trained on every fold and at least three times."""
    leader, *others = ranking
    error_probability = sum(entry.chance_to_lead or 0 for entry in others)
    return error_probability < _SETTLED_PROBABILITY and len(leader.replicates) >= max(
        3, leader.folds
    )


def collect_scores(entries: Iterable[RankedConfiguration], objective: Objective) -> Scores:
    """Return the main objective of each replicate, signed so that higher is better."""
    return {
        (run.configuration, run.fold, run.seed): -_compute_costs(run.metrics, objective)[0]
        for entry in entries
        for run in entry.replicates
    }


def _order_ties(ranking: list[RankedConfiguration], metric: str) -> list[RankedConfiguration]:
    """Order means that differ only by rounding: the baseline first, then by trial number.

    Otherwise the unit would decide between the scores (0.1, 0.5) and (0.2, 0.4).
    """
    ties: list[list[RankedConfiguration]] = []
    tied_mean = math.nan
    for entry in ranking:
        mean = entry.compute_mean(metric)
        error = get_rounding_error(*(run.metrics[metric] for run in entry.replicates))
        if not abs(mean - tied_mean) <= error:
            ties.append([])
            tied_mean = mean
        ties[-1].append(entry)
    return [
        entry
        for tied in ties
        for entry in sorted(tied, key=lambda e: (not e.is_baseline, e.replicates[0].trial))
    ]


def _order_by_estimate(
    ranking: list[RankedConfiguration], objective: Objective, required: int
) -> list[RankedConfiguration]:
    """Reorder `ranking` by estimated true scores, and set each entry's `chance_to_lead`."""
    from analysis.racing.race_fit import fit_race

    # In a large sweep, the worst configurations without extra runs are not fitted, and stay last.
    by_priority = sorted(ranking, key=lambda e: len(e.replicates) == required and not e.is_baseline)
    unfitted = by_priority[MAX_ESTIMATED_CONFIGURATIONS:]
    fitted = {entry.id for entry in by_priority[:MAX_ESTIMATED_CONFIGURATIONS]}
    entries = {entry.id: entry for entry in ranking if entry.id in fitted}
    baseline = next((entry.id for entry in ranking if entry.is_baseline), None)
    fit = fit_race(collect_scores(entries.values(), objective), baseline)
    ordered = [replace(entries[str(id_)], chance_to_lead=fit.chances.get(id_)) for id_ in fit.order]
    return [*ordered, *unfitted]


def _compute_mean(values: Sequence[float]) -> float:
    if not all(map(math.isfinite, values)):
        return sum(values)  # infinite or NaN; fmean would raise for inf and -inf together
    try:
        return statistics.fmean(values)
    except OverflowError:  # the sum exceeds the largest float
        return statistics.mean(values)


def mark_pareto_set(costs: Sequence[Sequence[float]]) -> list[bool]:
    """Return for each row of `costs` whether it is in the Pareto set.

    A row is in the set if no other row is as low in all costs and lower in one.
    """
    front: set[tuple[float, ...]] = set()
    for row in sorted(set(map(tuple, costs))):  # in this order, only an earlier row can dominate
        if not any(all(map(operator.le, other, row)) for other in front):
            front.add(row)
    return [tuple(row) in front for row in costs]


def _compute_costs(metrics: Mapping[str, float], objective: Objective) -> list[float]:
    """Return the objectives' values, signed so that lower is better."""
    return [
        -metrics[name] if direction == "max" else metrics[name]
        for name, direction in objective.items()
    ]
