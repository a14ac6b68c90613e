"""Describes what a sweep searched: the report's introduction and its table of settings."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from search.selection.ranking import rank_trials
from search.sweep.directory import SPLIT
from search.sweep.identity import READER_VERSION
from search.sweep.manifest import BEST_EPOCH_NOTE, Manifest
from search.sweep.study import read_summaries
from search.sweep.trial import Trial, TrialSummary
from trainables.files import read_json


def describe_search(directory: Path, manifest: Manifest) -> str:
    """Return the report's introduction: the objectives, the dataset and the patient counts."""
    space = manifest.space
    objectives = [
        f"the {'highest' if w == 'max' else 'lowest'} {m}" for m, w in space.objective.items()
    ]
    text = f"A search for {' and '.join(objectives)}"
    if space.data:
        split = read_json(directory / SPLIT)
        splits = split if space.folds > 1 else [split]
        text += f", on {space.data.dataset} data. Validation patients: "
        if space.folds > 1:
            text += _describe_validation(manifest, splits, read_summaries(directory, manifest))
        else:
            text += str(len(set(split["val"])))
        text += f". Test patients: {len(splits[0].get('test', []))}"
    parts = [
        space.description.rstrip("."),
        text,
        BEST_EPOCH_NOTE if space.score == "best" else "",
    ]
    return ". ".join(filter(None, parts)) + "."


def _describe_validation(
    manifest: Manifest, splits: Sequence[Mapping[str, list[str]]], trials: Sequence[TrialSummary]
) -> str:
    """Count the patients and folds that were scored, and those of the best configuration."""

    def describe_folds(folds: set[int]) -> str:
        patient_count = len({patient for fold in folds for patient in splits[fold]["val"]})
        return f"{patient_count}, in {_format_fold_count(len(folds), len(splits))} folds"

    folds = _find_complete_folds(trials)
    text = describe_folds(folds)
    if ranking := rank_trials(manifest, trials):
        best_folds = {run.fold for run in ranking[0].replicates}
        if best_folds != folds:
            text += f" (for the best configuration {describe_folds(best_folds)})"
    return text


def _find_complete_folds(trials: Sequence[TrialSummary]) -> set[int]:
    return {trial.spec.fold for trial in trials if trial.state == "complete"}


def _format_fold_count(complete_count: int, fold_count: int) -> str:
    return str(fold_count) if complete_count == fold_count else f"{complete_count} of {fold_count}"


def build_settings_table(
    directory: Path, manifest: Manifest, trials: Sequence[Trial]
) -> dict[str, str]:
    """Return the report's table of settings. It names no path."""
    space, identity = manifest.space, manifest.identity
    params = [trial.configuration.params for trial in trials] or [{}]
    fixed = {n: v for n, v in params[0].items() if all(p.get(n) == v for p in params)}
    searched = {name: space.params[name] for name in space.searched}
    race_trials = trials if manifest.racing else []  # a race adds seeds beyond `manifest.seeds`
    screen = space.active_screen.model_dump(exclude_defaults=True)
    settings = {
        "Space": ": ".join(filter(None, [manifest.name, space.description])),
        "Trainable": identity["trainable"],
        "Objective": ", ".join(
            f"{direction} {metric}" for metric, direction in space.objective.items()
        ),
        "Search": f"sampler {space.sampler}, pruner {space.pruner}, {space.epochs} epochs",
        **({"Patience": f"{space.patience} epochs"} if space.patience else {}),
        **({"Budget": f"{space.budget} trainings"} if space.budget else {}),
        **({"Warm start from": manifest.earlier.name} if manifest.earlier else {}),
        **({"Screen": _format_values(screen)} if screen else {}),
        "Seeds": ", ".join(
            map(str, sorted({*manifest.seeds, *(t.spec.seed for t in race_trials)}))
        ),
        "Searched": _format_values(searched),
        **{f"Variant {variant.name}": _format_values(variant.params) for variant in space.variants},
        "Baseline": _format_values(space.baseline or {}),
        "Fixed": _format_values(fixed),
    }
    if space.data:
        data = {
            key.removeprefix("data."): value
            for key, value in identity.items()
            if key.startswith("data.") and key not in ("data.dataset", READER_VERSION)
        }
        settings["Data"] = f"{space.data.dataset} ({identity['scans']}): {_format_values(data)}"
        split = read_json(directory / SPLIT)
        if space.folds > 1:
            folds = _format_fold_count(len(_find_complete_folds(trials)), space.folds)
            split, settings["Folds"] = split[0], f"{folds}; the first is below"
        parts = [f"{name} {len(split[name])} ({manifest.slices[name]:,})" for name in split]
        split_method = "from a file" if space.data.split else "by patient"
        settings["Patients (slices)"] = f"{', '.join(parts)}; {split_method}"
    return (
        settings | _describe_environments(manifest, trials) | {"Fingerprint": manifest.fingerprint}
    )


def _describe_environments(manifest: Manifest, trials: Sequence[Trial]) -> dict[str, str]:
    """Return the settings rows that list the software versions and devices of all trials."""
    environments = [environment for trial in trials for environment in trial.environments]
    versions = [environment.versions for environment in environments] or [manifest.versions]
    software = [
        f"{name} {' and '.join(dict.fromkeys(entry[name] for entry in versions if name in entry))}"
        for name in dict.fromkeys(name for entry in versions for name in entry)
    ]
    devices = dict.fromkeys(environment.hardware for environment in environments)
    return {"Software": ", ".join(software), "Devices": ", ".join(devices) or "none yet"}


def _format_values(values: Mapping[str, Any]) -> str:
    """Return `values` as comma-separated `name = value` pairs, or "none" if it is empty."""
    serialized = TypeAdapter(Any).dump_python(values, exclude_defaults=True)
    texts = (f"{name} = {json.dumps(v, ensure_ascii=False)}" for name, v in serialized.items())
    return ", ".join(texts) or "none"
