"""Spreads the items of a job over Ray actors, which start as they are needed."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ray

from search.backend.base import Job
from search.backend.ray_tune.job_actor import JobActor
from search.backend.ray_tune.object_store import make_payload
from search.backend.resources import TrialResources
from search.backend.timeouts import WORKER_TIMEOUT_SECONDS
from search.errors import SweepError
from search.events import Listener, Notice
from trainables.runtime.loading.plugins import Plugin

_END_OF_ITEMS = object()


class JobPool:
    """The `Workers` of a cluster: up to `max_size` actors, each with `resources`."""

    def __init__(
        self, plugin: Plugin, resources: TrialResources, max_size: int, emit: Listener
    ) -> None:
        self._plugin, self._resources = plugin, resources
        self._max_size, self._emit = max_size, emit
        self._actors: list[Any] = []
        self._idle: list[Any] = []
        # By pending future: its actor, and the index of its item if it has one.
        self._busy: dict[Any, tuple[Any, int | None]] = {}

    def map[T](self, job: Job[T], items: Iterable[Any]) -> Iterator[T]:
        payload = ray.put(make_payload(job))
        loaded_actors = set()  # those that have loaded `job`
        # Items of an abandoned call still occupy their actors, but their results are discarded.
        self._busy = {future: (actor, None) for future, (actor, _) in self._busy.items()}
        results: dict[int, Any] = {}
        source, sent_count, yielded_count = iter(items), 0, 0
        item = next(source, _END_OF_ITEMS)
        while item is not _END_OF_ITEMS or yielded_count < sent_count:
            if yielded_count in results:
                yield _fetch_result(results.pop(yielded_count))
                yielded_count += 1
            elif item is not _END_OF_ITEMS and self._idle:
                actor = self._idle.pop()
                if actor not in loaded_actors:
                    loaded_actors.add(actor)
                    future = actor.run.remote(item, actor.load_job.remote(payload))
                else:
                    future = actor.run.remote(item)
                self._busy[future] = actor, sent_count
                item, sent_count = next(source, _END_OF_ITEMS), sent_count + 1
            else:
                if item is not _END_OF_ITEMS:
                    self._add_actors()
                future = self._wait_for_future()
                actor, index = self._busy.pop(future)
                self._idle.append(actor)
                if index is not None:
                    results[index] = future

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _add_actors(self) -> None:
        """Request actors up to twice the number that have started, and at most `max_size`.

        An actor gets no item before it has started.
        """
        starting_count = sum(index is None for _, index in self._busy.values())
        target_count = max(1, 2 * (len(self._actors) - starting_count))
        remote: Any = ray.remote(JobActor)
        remote = remote.options(num_cpus=self._resources.cpus, num_gpus=self._resources.gpus)
        while len(self._actors) < min(target_count, self._max_size):
            actor = remote.remote(self._plugin, self._resources, str(Path.cwd()))
            self._actors.append(actor)
            self._busy[actor.wait_until_ready.remote()] = actor, None

    def _wait_for_future(self) -> Any:
        """Return the next completed future. Warn once if no actor starts within the timeout."""
        seconds = 0
        while not (ready := ray.wait(list(self._busy), timeout=1)[0]):  # polls, to handle signals
            seconds += 1
            is_timeout = seconds == math.ceil(WORKER_TIMEOUT_SECONDS)
            if is_timeout and all(index is None for _, index in self._busy.values()):
                self._emit(Notice(f"Waiting for {self._resources} on one node.", warning=True))
        return ready[0]


def _fetch_result(future: Any) -> Any:
    """Return the result of `future`, or raise the job's original exception.

    Raises SweepError if the worker was lost.
    """
    try:
        return ray.get(future)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        while isinstance(cause, ray.exceptions.RayTaskError):  # it was raised in `load_job`
            cause = cause.cause
        cause.add_note(f"On a worker:\n{error.traceback_str}")
        raise cause from None
    except ray.exceptions.RayError as error:
        first_line = str(error).partition("\n")[0]
        raise SweepError(f"A worker was lost ({first_line}). Run the command again.") from None
