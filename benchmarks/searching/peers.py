"""Existing search algorithms, as baselines.

Each trains the baseline configuration first, and recommends its best complete trial. A search runs
once; its result at a smaller budget is computed from the trials that fit in that budget.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Job:
    row: int
    scores: np.ndarray
    epoch: int  # the last epoch trained
    target_epoch: int
    handle: Any = None  # the search library's trial object
    trained_epochs: int = 0


class Random:
    def __init__(self, task):
        self.task, self.started = task, False

    def create_job(self):
        task = self.task
        row = (
            task.select_nearest_row(task.rng.random(task.table.coordinates.shape[1]))
            if self.started
            else task.baseline
        )
        self.started = True
        return Job(row, task.sample_curve(row), 0, task.table.epochs)

    def report_epoch(self, job):
        """Record the latest epoch of `job`, and return whether to stop it."""
        return False


class Tpe:
    """Optuna's default sampler with its median pruner."""

    def __init__(self, task):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.task, self.optuna, self.storage = task, optuna, optuna.storages.InMemoryStorage()
        sampler, pruner = self.make_sampler_and_pruner(int(task.rng.integers(2**31)))
        self.study = optuna.create_study(
            storage=self.storage, direction="maximize", sampler=sampler, pruner=pruner
        )
        unit = optuna.distributions.FloatDistribution(0, 1)
        self.space = {f"x{n}": unit for n in range(task.table.coordinates.shape[1])}

    def make_sampler_and_pruner(self, seed):
        return self.optuna.samplers.TPESampler(seed=seed), self.optuna.pruners.MedianPruner()

    def is_pruning_epoch(self, epoch):
        return True

    def create_job(self):
        task, trial = self.task, self.study.ask(self.space)
        row = (
            task.select_nearest_row([trial.params[n] for n in self.space])
            if trial.number
            else task.baseline
        )
        for (name, unit), value in zip(
            self.space.items(), task.table.coordinates[row], strict=True
        ):
            self.storage.set_trial_param(trial.number, name, value, unit)
        return Job(row, task.sample_curve(row), 0, task.table.epochs, trial)

    def report_epoch(self, job):
        score, trial = job.scores[job.epoch - 1], job.handle
        if job.epoch == job.target_epoch:
            self.study.tell(trial, score)
        elif self.is_pruning_epoch(job.epoch):
            trial.report(score, job.epoch)
            if trial.should_prune() and trial.number:
                self.study.tell(trial, state=self.optuna.trial.TrialState.PRUNED)
                return True
        return False


class TpeWithHalving(Tpe):
    """The sampler and the pruner of `sampler = "tpe"` with `pruner = "halving"`."""

    def make_sampler_and_pruner(self, seed):
        self.first_rung = max(2, self.task.table.epochs // 9)
        sampler = self.optuna.samplers.TPESampler(seed=seed, n_startup_trials=8)
        return sampler, self.optuna.pruners.SuccessiveHalvingPruner(self.first_rung, 3)

    def is_pruning_epoch(self, epoch):
        return epoch in (self.first_rung, 3 * self.first_rung, 9 * self.first_rung)


class PriorBand:
    """NePS's PriorBand, with the baseline as its prior. Promotions resume from checkpoints."""

    def __init__(self, task):
        import neps
        import torch

        torch.manual_seed(seed := int(task.rng.integers(2**31)))
        np.random.seed(seed)
        baseline_coordinates, epochs = task.table.coordinates[task.baseline], task.table.epochs
        space = {
            f"x{n}": neps.HPOFloat(0, 1, prior=float(value), prior_confidence="medium")
            for n, value in enumerate(baseline_coordinates)
        }
        self.task, self.names, self.rows = task, list(space), {}
        space["epochs"] = neps.HPOInteger(max(1, epochs // 9), epochs, is_fidelity=True)
        search = neps.algorithms.priorband(
            neps.SearchSpace(space), sample_prior_first="highest_fidelity"
        )
        self.search = neps.AskAndTell(search)

    def create_job(self):
        task, trial = self.task, self.search.ask()
        row, epoch = self.rows.get(trial.metadata.previous_trial_id, (None, 0))
        if row is None:
            row = (
                task.select_nearest_row([trial.config[n] for n in self.names])
                if self.rows
                else task.baseline
            )
        trial.config = dict(trial.config) | dict(
            zip(self.names, task.table.coordinates[row].tolist(), strict=True)
        )
        self.rows[trial.id] = row, trial.config["epochs"]
        return Job(row, task.sample_curve(row), epoch, trial.config["epochs"], trial)

    def report_epoch(self, job):
        if job.epoch == job.target_epoch:
            self.search.notify(job.handle, -float(job.scores[job.epoch - 1]))
        return False


PEERS = {"random": Random, "tpe": Tpe, "halving": TpeWithHalving, "priorband": PriorBand}


def compute_regrets(peer, task, workers, budget):
    """Return the regret at each budget from 1 on. Workers train an epoch each in turn."""
    search, table = PEERS[peer](task), task.table
    jobs, running, remaining_epochs = [], [], budget * table.epochs
    while True:
        while len(running) < workers and remaining_epochs > 0 and task.untried.any():
            jobs.append(job := search.create_job())
            running.append(job)
            remaining_epochs -= job.target_epoch - job.epoch
        if not running:
            break
        for job in list(running):
            job.epoch, job.trained_epochs = job.epoch + 1, job.trained_epochs + 1
            if search.report_epoch(job) or job.epoch == job.target_epoch:
                remaining_epochs += job.target_epoch - job.epoch
                running = [other for other in running if other is not job]
    spent = np.cumsum([job.trained_epochs for job in jobs]) / table.epochs
    complete = [
        (cost, job) for cost, job in zip(spent, jobs, strict=True) if job.epoch == table.epochs
    ]
    best = [
        max((job for cost, job in complete if cost <= limit), key=lambda job: job.scores[-1])
        for limit in range(1, budget + 1)
    ]
    return [table.compute_regret(job.row) for job in best]
