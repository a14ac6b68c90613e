"""Sweeps of `Toy` on the real scheduler and study, with metrics computed by a function."""

from dataclasses import dataclass
from unittest import mock

from harness.launching import TOY
from search.backend.in_process import InProcessBackend
from search.backend.workload import StepResult
from search.driver.preparation import prepare_sweep
from search.driver.run import Launch, run_search
from search.errors import Interrupted
from search.events import TrialUpdated, ignore_event
from search.options import Options
from search.scheduler.plan import make_plan
from search.scheduler.scheduler import Scheduler
from search.scheduler.strategy import make_search_strategy
from search.sweep.directory import write_manifest
from search.sweep.study import StudyWriter
from spaces.loader import load_space, parse_override


def load_plan(space, *overrides):
    return make_plan(load_space(str(space), overrides=[parse_override(text) for text in overrides]))


def prepare_toy_sweep(*overrides):
    return prepare_sweep(load_plan(TOY, *overrides), ignore_event)


def open_scheduler(directory, *overrides, retry=False):
    directory.mkdir(exist_ok=True)
    sweep = prepare_toy_sweep(*overrides)
    write_manifest(directory, sweep.manifest)
    strategy = make_search_strategy(sweep.plan, None, sweep.manifest)
    return Scheduler(StudyWriter(directory, sweep.manifest), strategy, retry)


def compute_quadratic_metrics(spec, epoch):
    """Return metrics that peak at x = 0.3, rise with `epoch`, and differ slightly by seed."""
    x = spec.configuration.params["x"]
    noise = 1e-4 * ((spec.seed * 7 + round(x * 100) + spec.configuration.params["n"]) % 5)
    return {"val/score": 1 - (x - 0.3) ** 2 - 0.1 / epoch + noise * bool(spec.seed), "val/cost": x}


@dataclass
class ScriptedWorker:
    """A worker that reports `metrics(spec, epoch)` instead of training."""

    metrics: object = compute_quadratic_metrics
    movable: bool = False
    ignores_max_epochs: bool = True

    def assign(self, assignment):
        self.spec, self.epoch = assignment.spec, assignment.recorded_epochs
        self.ending = "screened" if assignment.is_screening else "complete"

    def step(self):
        if self.epoch == self.spec.fidelity.epochs:  # only the trial's final state was lost
            return StepResult(state=self.ending, ignores_max_epochs=self.ignores_max_epochs)
        self.epoch += 1
        metrics = {"train/seconds": 0.0} | self.metrics(self.spec, self.epoch)
        if any(value != value for value in metrics.values()):
            return StepResult([metrics], "diverged")
        if self.epoch < self.spec.fidelity.epochs:
            return StepResult([metrics], is_movable=self.movable)
        return StepResult([metrics], self.ending, ignores_max_epochs=self.ignores_max_epochs)

    def release(self):
        """Do nothing: this worker has no resources."""


def run_scripted(
    directory,
    sweep,
    metrics=compute_quadratic_metrics,
    limit=None,
    workers=1,
    ignores_max_epochs=True,
    **options,
):
    """Run `sweep` until `limit` trials have ended, and return them in the order they ended."""
    ended_trials = []

    def handle_event(event):
        if isinstance(event, TrialUpdated) and event.trial.state != "unfinished":
            ended_trials.append(event.trial)
            if len(ended_trials) == limit:
                raise Interrupted

    backend = InProcessBackend(
        workers, lambda workload: ScriptedWorker(metrics, ignores_max_epochs=ignores_max_epochs)
    )
    launch = Launch(backend, Options(**options), emit=handle_event)
    with mock.patch("os.fsync"), mock.patch("search.driver.run.try_writing_report"):
        run_search(directory, sweep, launch)
    return ended_trials


def run_toy_search(directory, *overrides, **arguments):
    """Run the space of `Toy` with the PATH=VALUE `overrides`. `arguments` go to `run_scripted`."""
    return run_scripted(directory, prepare_toy_sweep(*overrides), **arguments)


def get_x_values(trials):
    return [trial.configuration.params["x"] for trial in trials]
