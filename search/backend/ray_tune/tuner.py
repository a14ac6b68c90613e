"""Runs a `Tuner` whose searcher and scheduler only pass messages to a dispatcher."""

import re
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from search.backend.ray_tune.actor import ActorConfig, WorkerActor
from search.backend.ray_tune.dispatcher_lock import GuardedDispatcher

_NO_PYTHON_ERROR = (
    "The worker's process ended without a Python error, as after a segmentation fault in compiled "
    "code, a call of os._exit, or a kill by the system."
)
_OUT_OF_MEMORY = "running low on memory"  # in the text of Ray's OutOfMemoryError

# Tune pickles its searcher and scheduler, so they cannot hold the dispatcher themselves.
_guard: GuardedDispatcher


def run_tuner(guard: GuardedDispatcher, config: ActorConfig, scratch: Path) -> None:
    """Run a fresh Tuner. `Tuner.restore` would lose and repeat trials."""
    global _guard
    _guard = guard
    trainable = tune.with_parameters(WorkerActor, shared=config)
    resources = {"cpu": config.resources.cpus, "gpu": config.resources.gpus}
    tune.Tuner(
        tune.with_resources(trainable, resources),
        tune_config=tune.TuneConfig(
            search_alg=_AssignmentSearcher(),
            scheduler=_ResultScheduler(),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: "trial",  # it stays empty
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(scratch),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()


class _AssignmentSearcher(Searcher):
    def suggest(self, trial_id: str) -> Any:
        if _guard.done.is_set():  # Tune then frees its workers, which `confirm` needs next
            return Searcher.FINISHED
        with _guard.acquire_for_tune() as dispatcher:
            assignment = dispatcher.assign_next_trial(trial_id)
        if assignment:
            return {"assignment": assignment}
        return Searcher.FINISHED if _guard.done.is_set() else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: `_ResultScheduler` has already notified the dispatcher."""


class _ResultScheduler(FIFOScheduler):
    def __init__(self) -> None:
        super().__init__()
        self.pending: list[TuneTrial] = []

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self.pending.append(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        """Choose the newest pending trial, for which no worker is starting yet.

        Tune gives a free worker to the chosen trial, and cancels the worker that was starting for
        it. If the oldest were chosen, short trials would prevent a second worker from ever
        starting.
        """
        # A Callback could also report starts, but with any callback Tune imports all of MLflow.
        for trial in self.pending:
            if trial.status == TuneTrial.RUNNING:
                with _guard.acquire_for_tune() as dispatcher:
                    dispatcher.on_worker_started(trial.trial_id)
        self.pending = [trial for trial in self.pending if trial.status == TuneTrial.PENDING]
        return self.pending[-1] if self.pending else None

    def on_trial_result(
        self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]
    ) -> str:
        step = result.pop("step")  # Tune would retain each trial's last result forever
        with _guard.acquire_for_tune() as dispatcher:
            should_continue = dispatcher.record_result(trial.trial_id, step)
        return TrialScheduler.CONTINUE if should_continue else TrialScheduler.STOP

    def on_trial_error(self, tune_controller: Any, trial: TuneTrial) -> None:
        text = _pop_error_text(trial)
        out_of_memory = _OUT_OF_MEMORY in text
        cause = text if out_of_memory or "Traceback" in text else _NO_PYTHON_ERROR
        with _guard.acquire_for_tune() as dispatcher:
            dispatcher.on_worker_died(trial.trial_id, cause, out_of_memory)


def _pop_error_text(trial: TuneTrial) -> str:
    """Read and delete Tune's error file for `trial`, since all trials share one directory.

    `Trial.get_error` reads Tune's storage, to which the file has not been copied yet.
    """
    if not trial.error_file:
        return ""
    path = Path(trial.error_file)
    text = path.read_text(errors="replace").partition("\n")[2]  # after a line with the date
    path.unlink()
    return re.sub(r"\x1b\[\d+m", "", text).strip()
