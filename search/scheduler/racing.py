"""Racing: spends the remaining budget on extra runs of configurations that may still be best."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from statistics import NormalDist

import numpy as np

from analysis.racing.race_fit import TIE_TOLERANCE, RaceFit, fit_race
from analysis.ranking import MAX_ESTIMATED_CONFIGURATIONS, is_settled
from search.scheduler.budget import count_affordable_runs, count_reserved_trainings
from search.scheduler.replication import FixedReplicates, NewConfiguration, Step
from search.selection.ranking import rank_trials
from search.sweep.manifest import Manifest
from search.sweep.trial import Configuration, Trial, TrialSpec

_MAX_LEADER_TO_BASELINE_RATIO = (
    3  # the baseline has at least a third as many replicates as the leader
)


@dataclass(frozen=True)
class Race:
    """A `ReplicationPolicy` that adds replicates one at a time, after the initial ones.

    All configurations use the same folds and seeds in the same order, all folds before a second
    seed, so comparisons are paired. The next replicate goes to the configuration with the highest
    knowledge gradient (Frazier, Powell and Dayanik, 2008): the expected improvement of the
    top-ranked configuration, or leader.
    """

    initial_replicates: FixedReplicates
    manifest: Manifest

    def list_specs(self, configuration: Configuration) -> list[TrialSpec]:
        return self.initial_replicates.list_specs(configuration)

    def list_due_specs(
        self, configuration: Configuration, trials: Mapping[TrialSpec, Trial]
    ) -> list[TrialSpec]:
        return self.initial_replicates.list_due_specs(configuration, trials)

    def is_in_search(self, spec: TrialSpec) -> bool:
        return spec.fidelity == self.initial_replicates.fidelity

    def select_next_step(
        self, trials: Sequence[Trial], remaining_budget: float, unproposed_count: int
    ) -> Step | None:
        reserved_count = count_reserved_trainings(self.manifest.space)
        if unproposed_count and count_affordable_runs(
            remaining_budget - reserved_count, self.initial_replicates.count
        ):
            return NewConfiguration(self.initial_replicates.fidelity)
        run_count = count_affordable_runs(remaining_budget)
        return self._select_replicate(trials, run_count) if run_count else None

    def estimate_future_epochs(
        self, trials: Sequence[Trial], remaining_budget: float, unproposed_count: int
    ) -> list[int]:
        return [self.initial_replicates.fidelity.epochs] * count_affordable_runs(remaining_budget)

    def _select_replicate(self, trials: Sequence[Trial], run_count: int) -> TrialSpec | None:
        """Return the most useful replicate, or None if the race is settled or has no results.

        `run_count` is the number of runs that the remaining budget covers.
        """
        ranking = rank_trials(self.manifest, trials)[:MAX_ESTIMATED_CONFIGURATIONS]
        if not ranking:
            return None
        trials_by_id = defaultdict(list)
        for trial in trials:
            trials_by_id[trial.configuration.id].append(trial)
        # A configuration that has failed would probably fail again, and use up the budget.
        candidate_ids = [
            e.id for e in ranking if all(t.state != "failed" for t in trials_by_id[e.id])
        ]
        if not candidate_ids:
            return None
        if len(candidate_ids) < 2 or is_settled(ranking):
            selected_id = next(iter(self._count_missing_folds(candidate_ids, trials_by_id)), None)
        else:
            missing = self._count_missing_folds(candidate_ids, trials_by_id)
            selected_id = (
                (next(iter(missing)) if sum(missing.values()) >= run_count else None)
                or self._find_lagging_baseline(candidate_ids, trials_by_id)
                or self._select_by_knowledge_gradient(candidate_ids, trials_by_id)
            )
        if selected_id is None:
            return None
        existing_specs = {trial.spec for trial in trials_by_id[selected_id]}
        specs = (
            self.initial_replicates.make_spec(trials_by_id[selected_id][0].configuration, index)
            for index in count()
        )
        return next(spec for spec in specs if spec not in existing_specs)

    def _count_missing_folds(
        self, candidate_ids: list[str], trials: Mapping[str, list[Trial]]
    ) -> dict[str, int]:
        """Return the number of untrained folds of the leader and the baseline, omitting zeros."""
        ids = [id_ for id_ in candidate_ids if id_ in (candidate_ids[0], self.manifest.baseline)]
        counts = {
            id_: self.initial_replicates.folds - len({t.spec.fold for t in trials[id_]})
            for id_ in ids
        }
        return {id_: missing for id_, missing in counts.items() if missing > 0}

    def _find_lagging_baseline(
        self, candidate_ids: list[str], trials: Mapping[str, list[Trial]]
    ) -> str | None:
        """Return the baseline's id if it has too few runs for a comparison with the leader."""
        baseline, leader_run_count = self.manifest.baseline, len(trials[candidate_ids[0]])
        min_run_count = max(
            min(leader_run_count, max(2, self.initial_replicates.folds)),
            leader_run_count // _MAX_LEADER_TO_BASELINE_RATIO,
        )
        return (
            baseline
            if baseline in candidate_ids and len(trials[baseline]) < min_run_count
            else None
        )

    def _select_by_knowledge_gradient(
        self, candidate_ids: list[str], trials: Mapping[str, list[Trial]]
    ) -> str:
        """Return the id of the configuration whose next run is most likely to change the leader."""
        runs = {
            (id_, trial.spec.fold, trial.spec.seed): trial
            for id_ in candidate_ids
            for trial in trials[id_]
        }
        sign, metric = self.manifest.sign, self.manifest.metric
        fit = fit_race(
            {run: sign * t.last[metric] for run, t in runs.items() if t.state == "complete"},
            self.manifest.baseline,
            [run for run, trial in runs.items() if trial.state == "unfinished"],
        )
        gradients = _compute_gradients(fit)
        if fit.worst is not None:
            worst, leader = str(fit.worst), str(fit.order[0])
            run_counts = len(trials[worst]), len(trials[leader])
            # Only paired runs are informative about the worst, so the leader runs first.
            selected_id = worst if run_counts[0] < run_counts[1] else leader
            gradient = _compute_worst_gradient(fit, *run_counts)
            gradients[selected_id] = max(gradient, gradients.get(selected_id, -math.inf))
        # With only two candidates the gradients are equal, and rounding must not break the tie.
        max_gradient = max(gradients.values())
        tied_ids = [
            id_
            for id_, gradient in gradients.items()
            if math.isclose(gradient, max_gradient, rel_tol=TIE_TOLERANCE, abs_tol=TIE_TOLERANCE)
        ]
        return min(tied_ids, key=lambda id_: len(trials[id_]))


def _compute_gradients(race: RaceFit) -> dict[str, float]:
    """Return the log knowledge gradient of each candidate, in units of the noise."""
    fit = race.estimates
    if len(fit.configurations) == 1:
        return {str(race.order[0]): -math.inf}
    first, second = map(fit.configurations.index, race.order[:2])
    gaps = np.abs(fit.effects[first] - fit.effects) / math.sqrt(fit.noise)
    gaps[first] = gaps[second]
    # Variance common to all effects, such as their offset from the fold means, changes no rank.
    variances = np.diag(fit.covariance) - fit.covariance[first]
    variances[first] = fit.covariance[first, first] - fit.covariance[first, second]
    variances = np.maximum(variances / fit.noise, 1e-9)
    steps = variances / np.sqrt(variances + 1)  # standard deviation of one run's update
    return {
        str(id_): _compute_log_expected_gain(gap, step)
        for id_, gap, step in zip(fit.configurations, gaps, steps, strict=True)
    }


def _compute_worst_gradient(race: RaceFit, run_count: int, leader_run_count: int) -> float:
    """Return the log knowledge gradient of `race.worst`, from its probability of being best."""
    probability = race.chances[race.worst]
    if probability < TIE_TOLERANCE:
        return -math.inf
    variance, leader_variance = 1 / (run_count + 1), 1 / (leader_run_count + 1)
    gap = -NormalDist().inv_cdf(probability) * math.sqrt(variance + leader_variance)
    return _compute_log_expected_gain(gap, variance / math.sqrt(variance + 1))


def _compute_log_expected_gain(gap: float, step: float) -> float:
    """Return log E[max(0, step Z - gap)] for a standard normal Z."""
    z, normal = gap / step, NormalDist()
    if z > 5:  # the exact form would round to 0
        return math.log(step) - z * z / 2 - 2 * math.log(z) - math.log(math.tau) / 2
    return math.log(step * (normal.pdf(z) - z * normal.cdf(-z)))
