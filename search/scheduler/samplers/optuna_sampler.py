"""Proposes configurations with Optuna's samplers.

The sampler has a separate in-memory study, rebuilt at each launch, with one entry (an Optuna trial)
for each configuration. Optuna therefore sees the mean over replicates, and no duplicates.
"""

import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import optuna
from optuna import samplers
from optuna.exceptions import ExperimentalWarning
from optuna.trial import TrialState

from search.scheduler.samplers.base import Proposal
from search.scheduler.search_space import SearchSpace
from search.sweep.study import get_study_directions
from search.sweep.trial import Configuration, Trial
from spaces.schema import MAX_TRIALS, Space

MakeSampler = Callable[[int], samplers.BaseSampler]  # from a seed

# Optuna's samplers that learn from results.
ADAPTIVE_SAMPLERS: dict[str, MakeSampler] = {
    "tpe": lambda seed: samplers.TPESampler(seed=seed, n_startup_trials=8),
    "gp": lambda seed: samplers.GPSampler(seed=seed, n_startup_trials=6),
    # The default population of 50 would keep a sweep of usual length in its first generation.
    "nsga2": lambda seed: samplers.NSGAIISampler(seed=seed, population_size=8),
}
_SAMPLERS_IGNORING_PRUNED = ("gp", "nsga2")  # the samplers that ignore pruned entries
_MAX_ADAPTIVE_ATTEMPTS = 3  # to find a new configuration, before falling back to a random one
_MAX_RANDOM_ATTEMPTS = 200

warnings.filterwarnings("ignore", category=ExperimentalWarning)


class OptunaSampler:
    """Proposes with the `adaptive` sampler, or at random if that is None.

    `build_configuration` makes a configuration from the searched values, or returns None if the
    trainable rejects them.
    """

    def __init__(
        self,
        space: Space,
        search_space: SearchSpace,
        listed: Sequence[Configuration],
        build_configuration: Callable[[dict[str, Any]], Configuration | None],
        adaptive: MakeSampler | None,
    ) -> None:
        self.listed, self.exhausted, self._adaptive = listed, False, adaptive
        self._scores: list[list[float]] = []  # the objectives of each complete entry
        self._unscored: list[int] = []  # pruned or diverged entries that await a penalty score
        self._space, self._search_space, self._build_configuration = (
            space,
            search_space,
            build_configuration,
        )
        self._storage = optuna.storages.InMemoryStorage()
        self.study = optuna.create_study(
            storage=self._storage, directions=get_study_directions(space.objective)
        )
        self._study_id = self._storage.get_study_id_from_name(self.study.study_name)
        self._entries: dict[Configuration, int] = {}  # trial ids in the sampler's study
        self._random_points = self._draw_random_points()

    @property
    def remaining_count(self) -> int:
        if self.exhausted:
            return 0
        return max(0, self._space.configuration_count - len(self._entries))

    def register_proposal(self, proposal: Proposal) -> bool:
        """Add the configuration to the study, unless it is a baseline outside the search space."""
        configuration, search_space = proposal.configuration, self._search_space
        if configuration in self._entries:
            return True
        point = search_space.encode(configuration)
        distributions = {name: search_space.distributions[name] for name in point}
        if (
            list(point) == search_space.list_active(point)
            and self._build_new_configuration(point) == configuration
        ):
            entry = optuna.create_trial(
                state=TrialState.RUNNING,
                params=point,
                distributions=distributions,
                system_attrs=dict(proposal.system_attrs),
            )
            self._entries[configuration] = self._storage.create_new_trial(self._study_id, entry)
        return True

    def propose(self) -> Proposal | None:
        if not self.remaining_count:
            return None
        if self._adaptive:
            for attempt in range(_MAX_ADAPTIVE_ATTEMPTS):
                if proposal := self._request_proposal(self._adaptive, attempt):
                    return proposal
        configuration = next(self._random_points, None)
        if configuration is None:
            self.exhausted = True
            return None
        proposal = Proposal(configuration)
        self.register_proposal(proposal)
        return proposal

    def record_results(self, trials: Sequence[Trial]) -> None:
        entry = self._entries.get(trials[0].configuration)
        # A race adds replicates later, but Optuna takes one result for each entry.
        if (
            entry is None
            or entry in self._unscored
            or self._storage.get_trial(entry).state.is_finished()
        ):
            return
        trials = trials[: self._space.replicates]  # on the same folds and seeds as every other
        states, objectives = {trial.state for trial in trials}, list(self._space.objective)
        if states == {"complete"}:
            means = [statistics.fmean(trial.last[name] for trial in trials) for name in objectives]
            self._storage.set_trial_state_values(entry, TrialState.COMPLETE, means)
            self._scores.append(means)
            self._assign_penalty_scores()
            return
        penalised_states = states & {"pruned", "diverged"}
        if penalised_states and self._space.sampler in _SAMPLERS_IGNORING_PRUNED:
            self._unscored.append(entry)
            self._assign_penalty_scores()
            return
        for trial in trials:
            if trial.state == "pruned":
                score = trial.last[objectives[0]]
                self._storage.set_trial_intermediate_value(entry, trial.epochs, score)
        # TPE ignores failed trials but avoids pruned ones, so a diverged trial is marked pruned.
        state = TrialState.PRUNED if penalised_states else TrialState.FAIL
        self._storage.set_trial_state_values(entry, state)

    def _assign_penalty_scores(self) -> None:
        """Score pruned and diverged entries below the worst, once two scores define a scale."""
        if not self._unscored or len(self._scores) < 2:
            return
        signs = np.array(
            [1 if direction == "max" else -1 for direction in self._space.objective.values()]
        )
        gains = signs * np.array(self._scores)
        penalty_scores = signs * (gains.min(axis=0) - np.ptp(gains, axis=0))
        for entry in self._unscored:
            self._storage.set_trial_state_values(
                entry, TrialState.COMPLETE, penalty_scores.tolist()
            )
        self._unscored = []

    def _request_proposal(self, make_sampler: MakeSampler, attempt: int) -> Proposal | None:
        """Request one point from an adaptive sampler. Return None if it is invalid or not new."""
        # Optuna stores no random state, so each proposal is seeded from its index in the sweep.
        entropy = np.random.SeedSequence([self._space.sampler_seed, len(self._entries), attempt])
        self.study.sampler = make_sampler(int(entropy.generate_state(1)[0]))
        optuna_trial = self.study.ask()
        self._search_space.suggest(optuna_trial)
        entry = self._storage.get_trial_id_from_study_id_trial_number(
            self._study_id, optuna_trial.number
        )
        configuration = self._build_new_configuration(optuna_trial.params)
        if configuration is None:
            self._storage.set_trial_state_values(entry, TrialState.FAIL)
            return None
        self._entries[configuration] = entry
        return Proposal(configuration, self._storage.get_trial_system_attrs(entry))

    def _build_new_configuration(self, point: dict[str, Any]) -> Configuration | None:
        """Return the configuration at Optuna's `point`, or None if it is invalid or not new."""
        configuration = self._build_configuration(self._search_space.decode(point))
        return None if configuration in self._entries else configuration

    def _draw_random_points(self) -> Iterator[Configuration]:
        """Yield untried random configurations, in the same order at every launch, until none
        remain.
        """
        seed = self._space.sampler_seed
        sampler: samplers.BaseSampler = samplers.RandomSampler(seed)
        if self._space.sampler == "qmc":
            sampler = samplers.QMCSampler(scramble=True, seed=seed, warn_independent_sampling=False)
        study = optuna.create_study(sampler=sampler)
        dimensions = self._search_space.dimensions
        values = [[d.encode(value) for value in d.list_values()] for d in dimensions.values()]
        size = math.prod(len(listed) or math.inf for listed in values)
        miss_count = 0
        while len(self._entries) < size and miss_count < _MAX_RANDOM_ATTEMPTS + len(self._entries):
            optuna_trial = study.ask(self._search_space.distributions)
            study.tell(optuna_trial, 0)
            miss_count += 1
            if configuration := self._build_new_configuration(optuna_trial.params):
                miss_count = 0
                yield configuration
        if size <= MAX_TRIALS:  # random draws may miss the last few points of a discrete space
            for point in product(*values):
                if configuration := self._build_new_configuration(
                    dict(zip(dimensions, point, strict=True))
                ):
                    yield configuration
