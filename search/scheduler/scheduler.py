"""Selects the next trial to train, and records each result in the study.

All state is rebuilt from the study, so starting, resuming and extending share one code path.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from search.events import RemainingWork
from search.scheduler.budget import compute_committed_cost, count_affordable_runs
from search.scheduler.pruners import is_worth_pruning
from search.scheduler.samplers.base import Proposal
from search.scheduler.strategy import Strategy
from search.selection.pooling import compute_pooled_scores
from search.sweep.cost import compute_spent_cost
from search.sweep.study import StudyWriter
from search.sweep.trial import Configuration, Environment, Metrics, State, Trial, TrialSpec

_TIME_SLICE_COUNT = 8  # approximate maximum number of time slices per trial in the last wave
_UNPROPOSED = Configuration("", "", {}, {})  # placeholder for a configuration not yet proposed


class Scheduler:
    """Queues a strategy's trials and records their results. `key` identifies a running trial."""

    def __init__(self, study: StudyWriter, strategy: Strategy, retry_failed: bool = False) -> None:
        self.study, self.strategy, self.manifest = study, strategy, study.manifest
        self.running: dict[str, Trial] = {}
        self._queue: deque[Trial] = deque()
        self._trials: dict[Configuration, dict[TrialSpec, Trial]] = defaultdict(dict)
        self._other_cost = 0.0  # of stored trials outside this search, e.g. from a wider grid
        self._is_policy_idle = False  # whether the policy has no next step until another trial ends
        self._restore_state(retry_failed)

    def list_trials(self) -> list[Trial]:
        """Return the trials of this search. The study may have others, e.g. from a wider grid."""
        return [trial for by_spec in self._trials.values() for trial in by_spec.values()]

    def count_remaining(self, upper_bound: bool = False) -> RemainingWork:
        """Count the remaining trials and epochs.

        `upper_bound` includes the replicates that run only if their first trial is not pruned.
        """
        policy, unproposed_count = self.strategy.replication, self.strategy.sampler.remaining_count
        epoch_counts = [
            trial.spec.fidelity.epochs - trial.epochs for trial in self._list_unfinished_trials()
        ]
        if upper_bound or self.strategy.budget:
            epoch_counts += [spec.fidelity.epochs for spec in self._list_deferred_specs()]
        if upper_bound and not self.strategy.budget:
            epoch_counts += [
                spec.fidelity.epochs for spec in policy.list_specs(_UNPROPOSED)
            ] * unproposed_count
        elif self.running or not self._is_policy_idle:
            epoch_counts += policy.estimate_future_epochs(
                self._list_budgeted_trials(), self.compute_remaining_budget(), unproposed_count
            )
        return RemainingWork(len(epoch_counts), sum(epoch_counts))

    def compute_remaining_budget(self) -> float:
        """Return the uncommitted budget in full trainings, or 0 if there is no budget."""
        if not self.strategy.budget:
            return 0.0
        committed_cost = self._other_cost + compute_committed_cost(
            self.manifest, self.list_trials()
        )
        return max(0.0, self.strategy.budget - committed_cost - len(self._list_deferred_specs()))

    def enqueue_next_step(self) -> None:
        """Queue the policy's next step, if the queue is empty."""
        sampler, policy = self.strategy.sampler, self.strategy.replication
        while not (self._queue or self._is_policy_idle):
            step = policy.select_next_step(
                self._list_budgeted_trials(),
                self.compute_remaining_budget(),
                sampler.remaining_count,
            )
            if step is None:
                self._is_policy_idle = True
            elif isinstance(step, TrialSpec):
                self._promote_or_add(step)
                self._add_due_trials(Proposal(step.configuration))
            elif proposal := sampler.propose():
                seed = self.manifest.space.first_seed
                self._add_trial(
                    TrialSpec(proposal.configuration, 0, seed, step.fidelity), proposal.system_attrs
                )
                self._add_due_trials(proposal)

    def start_next(self) -> Trial | None:
        """Mark the next trial as running and return it, or None if none can start now."""
        self.enqueue_next_step()
        if not self._queue:
            return None
        return self._update_running_trial(self.study.start(self._queue.popleft()))

    def requeue_trial(self, key: str) -> None:
        """Return a trial that has lost its worker to the front of the queue."""
        self._queue.appendleft(self.running.pop(key))

    def try_preempt(self, key: str, slot_count: int) -> bool:
        """Move a running trial to the end of the queue if that balances the last wave of trials.

        Returns whether it was moved. Three trials on two workers (`slot_count`) take twice the
        duration of a trial without time slicing, and 1.5 times with it.
        """
        if self.strategy.pruner or not 0 < len(self._queue) < slot_count:
            return False
        if self.strategy.sampler.remaining_count or count_affordable_runs(
            self.compute_remaining_budget()
        ):
            return False
        trial = self.running[key]
        if trial.epochs - self._queue[0].epochs < max(
            1, trial.spec.fidelity.epochs // _TIME_SLICE_COUNT
        ):
            return False
        self._queue.append(self.running.pop(key))
        return True

    def add_environment(self, key: str, environment: Environment) -> Trial:
        return self._update_running_trial(
            self.study.add_environment(self.running[key], environment)
        )

    def add_epoch(self, key: str, metrics: Metrics) -> Trial:
        return self._update_running_trial(self.study.add_epoch(self.running[key], metrics))

    def set_best(self, key: str, metrics: Metrics) -> None:
        """Record the metrics of a trial's best epoch, which become its result."""
        self._update_running_trial(self.study.set_best(self.running[key], metrics))

    def should_prune(self, key: str) -> bool:
        """Return whether to prune the trial. Only a configuration's first replicate is pruned."""
        trial, pruner = self.running[key], self.strategy.pruner
        if (
            pruner is None
            or trial.spec != self.strategy.replication.list_specs(trial.configuration)[0]
        ):
            return False
        if not math.isfinite(trial.last.get(self.study.objectives[0], math.nan)):
            return False  # a score such as a surface distance may be undefined in early epochs
        if not is_worth_pruning(trial.epochs, trial.spec.fidelity.epochs):
            return False
        # The pruner is also called for the baseline, because that adds its scores to the rungs.
        prune = pruner.prune(self.study.study, self.study.get_frozen_trial(trial))
        return prune and trial.configuration != self.strategy.never_pruned

    def end_trial(
        self, key: str, state: State, error: str = "", ignores_max_epochs: bool = False
    ) -> Trial:
        """Record the end of a running trial, and queue the replicates that are then due."""
        trial, pooled = self.running.pop(key), None
        if state == "complete":
            siblings = list(self._trials[trial.configuration].values())
            pooled = compute_pooled_scores(self.study.path.parent, self.manifest, trial, siblings)
        if state in ("complete", "screened") and self.manifest.space.sampler == "auto":
            trial = self.study.set_ignores_max_epochs(trial, ignores_max_epochs)
        trial = self.study.end(trial, state, error, pooled)
        self._is_policy_idle = False
        self._register_trial(trial)
        self._add_due_trials(Proposal(trial.configuration))
        return trial

    def _restore_state(self, retry_failed: bool) -> None:
        """Load the study's trials and queue the remaining work, with started trials first."""
        sampler, stored = self.strategy.sampler, self.study.list_trials()
        configurations = dict.fromkeys(sampler.listed)
        for trial in stored:
            notes = self.study.get_frozen_trial(trial).system_attrs
            if not sampler.register_proposal(Proposal(trial.configuration, notes)):
                continue
            configurations.setdefault(trial.configuration)
            if self.strategy.replication.is_in_search(trial.spec):
                retry = retry_failed and trial.state == "failed"
                self._register_trial(self.study.create_attempt(trial) if retry else trial)
        search_keys = {trial.key for trial in self.list_trials()}
        self._other_cost = sum(
            compute_spent_cost(self.manifest, t) for t in stored if t.key not in search_keys
        )
        self._queue = deque(sorted(self._queue, key=lambda trial: not trial.started))
        for configuration in configurations:
            sampler.register_proposal(Proposal(configuration))
            self._add_due_trials(Proposal(configuration))

    def _list_unfinished_trials(self) -> list[Trial]:
        return [*self.running.values(), *self._queue]

    def _list_deferred_specs(self) -> list[TrialSpec]:
        """Return the replicates that are deferred until their first trial completes unpruned."""
        return [
            spec
            for configuration in {trial.configuration for trial in self._list_unfinished_trials()}
            for spec in self.strategy.replication.list_specs(configuration)
            if spec not in self._trials[configuration]
        ]

    def _list_budgeted_trials(self) -> list[Trial]:
        """Return the trials that the policy plans from. Without a budget it needs none."""
        return self.list_trials() if self.strategy.budget else []

    def _promote_or_add(self, spec: TrialSpec) -> None:
        """Extend a screening trial to `spec` if that equals training from scratch, else add one."""
        trials_by_spec = self._trials[spec.configuration]
        for trial in trials_by_spec.values():
            if trial.can_continue and replace(trial.spec, fidelity=spec.fidelity) == spec:
                del trials_by_spec[trial.spec]
                self._register_trial(self.study.create_attempt(trial, spec.fidelity))
                return
        self._add_trial(spec, {})

    def _add_trial(self, spec: TrialSpec, sampler_notes: Mapping[str, Any]) -> None:
        search_space = self.strategy.search_space
        point = search_space.encode(spec.configuration)
        self._register_trial(self.study.add(spec, point, search_space.distributions, sampler_notes))

    def _register_trial(self, trial: Trial) -> None:
        self._trials[trial.configuration][trial.spec] = trial
        if trial.state == "unfinished":
            self._queue.append(trial)

    def _update_running_trial(self, trial: Trial) -> Trial:
        self.running[trial.key] = self._trials[trial.configuration][trial.spec] = trial
        return trial

    def _add_due_trials(self, proposal: Proposal) -> None:
        """Add the configuration's due trials, and report to the sampler once all have ended."""
        trials = self._trials[proposal.configuration]
        for spec in self.strategy.replication.list_due_specs(proposal.configuration, trials):
            if spec not in trials:
                self._add_trial(spec, proposal.system_attrs)
        if all(trial.state != "unfinished" for trial in trials.values()):
            self.strategy.sampler.record_results(list(trials.values()))
