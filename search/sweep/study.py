"""The Optuna study in the sweep directory: the only record of each trial's state and curve.

Each change is one appended line, so a kill at any moment leaves a valid record.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages.journal import (
    BaseJournalBackend,
    JournalFileBackend,
    JournalFileOpenLock,
    JournalStorage,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from search.sweep import journal, migration
from search.sweep.cost import is_screening
from search.sweep.directory import read_manifest
from search.sweep.journal import JOURNAL, MemoryJournal
from search.sweep.manifest import Manifest
from search.sweep.trial import (
    Configuration,
    Environment,
    Fidelity,
    Metrics,
    State,
    Trial,
    TrialSpec,
    TrialSummary,
)

STUDY_NAME = "sweep"

_STATES: dict[TrialState, State] = {
    TrialState.WAITING: "unfinished",
    TrialState.RUNNING: "unfinished",
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
}
_EPOCH_PREFIX = "epoch "  # followed by the epoch's number, this names the attribute that stores it

optuna.logging.set_verbosity(optuna.logging.ERROR)


def get_study_directions(objective: Mapping[str, str]) -> list[StudyDirection]:
    direction_by_name = {"max": StudyDirection.MAXIMIZE, "min": StudyDirection.MINIMIZE}
    return [direction_by_name[direction] for direction in objective.values()]


def read_trials(directory: Path) -> list[Trial]:
    """Read a sweep's trials with their curves."""
    return StudyReader(directory, read_manifest(directory)).list_trials()


def read_summaries(directory: Path, manifest: Manifest) -> list[TrialSummary]:
    """Read a sweep's trials without their curves, which is several times faster."""
    path = directory / JOURNAL
    storage = _open_storage(MemoryJournal(journal.read_compacted_lines(path)), path)
    summaries = (_summarize_trial(frozen, manifest) for frozen in _list_frozen_trials(storage))
    return list({summary.key: summary for summary in summaries}.values())


class StudyReader:
    """Reads a study that may still be growing. A directory without a study has no trials."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.path, self.manifest = directory / JOURNAL, manifest
        self._storage: JournalStorage | None = None
        self._converted: dict[int, tuple[FrozenTrial, Trial]] = {}

    @property
    def storage(self) -> JournalStorage:
        if self._storage is None:
            lock = JournalFileOpenLock(str(self.path))  # the default lock needs symbolic links
            self._storage = _open_storage(JournalFileBackend(str(self.path), lock), self.path)
        return self._storage

    def list_trials(self) -> list[Trial]:
        """Return the trials in order, each as of its latest attempt."""
        if self._storage is None and not self.path.exists():
            return []
        trials = map(self._convert, _list_frozen_trials(self.storage))
        return list({trial.key: trial for trial in trials}.values())

    def _convert(self, frozen: FrozenTrial) -> Trial:
        """Convert `frozen` to a `Trial`, cached until Optuna replaces `frozen` on a change."""
        cached_frozen, trial = self._converted.get(frozen.number, (None, None))
        if trial is None or cached_frozen is not frozen:
            summary = _summarize_trial(frozen, self.manifest)
            try:
                epochs = [
                    frozen.user_attrs[f"{_EPOCH_PREFIX}{n + 1}"] for n in range(summary.epochs)
                ]
            except KeyError:
                raise journal.build_damage_error(self.path) from None
            curve, times = ([epoch[part] for epoch in epochs] for part in ("metrics", "time"))
            trial = Trial(**vars(summary), curve=curve, times=times)
            self._converted[frozen.number] = frozen, trial
        return trial


class StudyWriter(StudyReader):
    """Appends to the study. Only the holder of the sweep's lock may create one.

    With `in_memory`, it works on a copy and needs no lock.
    """

    def __init__(self, directory: Path, manifest: Manifest, in_memory: bool = False) -> None:
        super().__init__(directory, manifest)
        if in_memory:
            self._storage = _open_storage(
                MemoryJournal(list(journal.iter_complete_lines(self.path))), self.path
            )
        else:
            journal.recover_from_kill(self.path)
        self.objectives = list(manifest.objective)
        self.study = optuna.create_study(
            storage=self.storage,
            study_name=STUDY_NAME,
            directions=get_study_directions(manifest.objective),
            load_if_exists=True,
        )
        self._study_id = self.storage.get_study_id_from_name(STUDY_NAME)
        # The storage's trial id for each attempt.
        self._trial_ids = [
            self.storage.get_trial_id_from_study_id_trial_number(self._study_id, frozen.number)
            for frozen in _list_frozen_trials(self.storage)
        ]
        self._next_number = max((trial.number + 1 for trial in self.list_trials()), default=0)

    def add(
        self,
        spec: TrialSpec,
        params: Mapping[str, Any],
        distributions: Mapping[str, BaseDistribution],
        sampler_notes: Mapping[str, Any],
    ) -> Trial:
        """Add a waiting trial. Unlike Optuna's `ask`, this is atomic and lets a grid grow."""
        attributes = {
            "trial": self._next_number,
            "key": spec.compute_key(self.manifest.fingerprint),
            **asdict(spec),
        }
        self._next_number += 1
        return self._create_trial(
            state=TrialState.WAITING,
            params=dict(params),
            distributions={name: distributions[name] for name in params},
            user_attrs=attributes,
            system_attrs=dict(sampler_notes),
        )

    def create_attempt(self, trial: Trial, fidelity: Fidelity | None = None) -> Trial:
        """Retry a failed `trial`, or promote a screened one to a higher `fidelity`.

        This creates a new Optuna trial, because Optuna never changes a finished one.
        """
        ended = self.get_frozen_trial(trial)
        return self._create_trial(
            state=TrialState.RUNNING,
            params=ended.params,
            distributions=ended.distributions,
            user_attrs=ended.user_attrs | ({"fidelity": asdict(fidelity)} if fidelity else {}),
            system_attrs=ended.system_attrs,
            intermediate_values=ended.intermediate_values,
        )

    def start(self, trial: Trial) -> Trial:
        if not trial.started:
            self.storage.set_trial_state_values(self._trial_ids[trial.attempt], TrialState.RUNNING)
        return self._convert(self.get_frozen_trial(trial))

    def add_environment(self, trial: Trial, environment: Environment) -> Trial:
        """Record the `environment` that trains `trial` from now on, unless it is unchanged."""
        recorded = trial.environments
        if recorded and replace(recorded[-1], first_epoch=environment.first_epoch) == environment:
            return trial
        preceding = [entry for entry in recorded if entry.first_epoch < environment.first_epoch]
        return self._set_attribute(
            trial, "environments", [asdict(entry) for entry in (*preceding, environment)]
        )

    def add_epoch(self, trial: Trial, metrics: Metrics) -> Trial:
        epoch, score = trial.epochs + 1, metrics.get(self.objectives[0], math.nan)
        # Write the pruner's value first: after a kill between the two writes, both are repeated.
        if len(self.objectives) == 1 and math.isfinite(score):
            self.storage.set_trial_intermediate_value(self._trial_ids[trial.attempt], epoch, score)
        entry = {"time": int(time.time() * 1000), "metrics": metrics}
        return self._set_attribute(trial, f"{_EPOCH_PREFIX}{epoch}", entry)

    def set_best(self, trial: Trial, metrics: Metrics) -> Trial:
        """Record the `metrics` of the best of the epochs that `trial` has trained so far."""
        return self._set_attribute(trial, "best", {"of": trial.epochs, "metrics": metrics})

    def set_ignores_max_epochs(self, trial: Trial, value: bool) -> Trial:
        if value == trial.ignores_max_epochs:
            return trial
        # "ignores_length" is the stored name of `TrialSummary.ignores_max_epochs`.
        return self._set_attribute(trial, "ignores_length", value)

    def end(
        self, trial: Trial, state: State, error: str = "", pooled: Metrics | None = None
    ) -> Trial:
        if pooled:
            self._set_attribute(trial, "pooled", pooled)
        if state == "screened":  # no value, so that no tool mistakes it for a full training
            ending, values = TrialState.PRUNED, None
        elif state in ("complete", "pruned"):
            ending = TrialState.COMPLETE if state == "complete" else TrialState.PRUNED
            values = [trial.last[name] for name in self.objectives]
        else:
            ending, values = TrialState.FAIL, None
            self._set_attribute(trial, "ending", {"state": state, "error": error})
        self.storage.set_trial_state_values(self._trial_ids[trial.attempt], ending, values)
        return self._convert(self.get_frozen_trial(trial))

    def get_frozen_trial(self, trial: Trial) -> FrozenTrial:
        """Return the Optuna trial of the latest attempt of `trial`."""
        return self.storage.get_trial(self._trial_ids[trial.attempt])

    def _create_trial(self, user_attrs: dict[str, Any], **fields: Any) -> Trial:
        # Storing the attempt's index lets `repair_journal` identify it after a line is lost.
        attributes = user_attrs | {"attempt": len(self._trial_ids)}
        template = optuna.create_trial(user_attrs=attributes, **fields)
        self._trial_ids.append(self.storage.create_new_trial(self._study_id, template))
        return self._convert(self.storage.get_trial(self._trial_ids[-1]))

    def _set_attribute(self, trial: Trial, name: str, value: Any) -> Trial:
        self.storage.set_trial_user_attr(self._trial_ids[trial.attempt], name, value)
        return self._convert(self.get_frozen_trial(trial))


def _open_storage(backend: BaseJournalBackend, path: Path) -> JournalStorage:
    try:
        return JournalStorage(backend)
    except (ValueError, LookupError, TypeError, AssertionError):
        raise journal.build_damage_error(path) from None


def _list_frozen_trials(storage: JournalStorage) -> list[FrozenTrial]:
    if not storage.get_all_studies():
        return []
    return storage.get_all_trials(storage.get_study_id_from_name(STUDY_NAME), deepcopy=False)


def _summarize_trial(frozen: FrozenTrial, manifest: Manifest) -> TrialSummary:
    attributes = migration.migrate_trial(frozen.user_attrs, manifest)
    ending = attributes.get("ending", {}) if frozen.state == TrialState.FAIL else {}
    # Epochs are appended in order, so the last such attribute is the latest epoch.
    latest = next(
        (name for name in reversed(list(attributes)) if name.startswith(_EPOCH_PREFIX)), None
    )
    epochs = int(latest.removeprefix(_EPOCH_PREFIX)) if latest else 0
    best = attributes.get("best", {})  # a promotion may have added epochs since
    scored_epoch = best if best.get("of") == epochs else attributes.get(latest or "", {})
    fidelity = Fidelity(**attributes["fidelity"])
    state = _STATES.get(frozen.state) or ending.get("state", "failed")
    if state == "pruned" and is_screening(manifest, fidelity):
        state = "screened"
    return TrialSummary(
        number=attributes["trial"],
        key=attributes["key"],
        spec=TrialSpec(
            Configuration(**attributes["configuration"]),
            attributes["fold"],
            attributes["seed"],
            fidelity,
        ),
        state=state,
        started=frozen.state != TrialState.WAITING,
        epochs=epochs,
        last=scored_epoch.get("metrics", {}),
        error=ending.get("error", ""),
        environments=tuple(Environment(**entry) for entry in attributes.get("environments", [])),
        pooled=attributes.get("pooled", {}),
        attempt=frozen.number,
        ignores_max_epochs=attributes.get("ignores_length", False),  # the stored name
    )
