"""Finds or creates the MLflow experiment of a sweep."""

import json
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Experiment, ViewType

from analysis.mlflow_store.schema import ABOUT_TAG, SWEEP_TAG, iter_search_results
from search.selection.description import describe_sweep
from search.sweep.manifest import Manifest
from search.tracking.privacy import PrivacyFilter
from search.tracking.store import resolve_artifact_location
from search.tracking.view import VIEW_TAG, build_shared_view


def find_experiment(client: MlflowClient, manifest: Manifest) -> Experiment | None:
    experiments = client.search_experiments(filter_string=f"tags.`{SWEEP_TAG}` = '{manifest.id}'")
    return experiments[0] if experiments else None


def update_experiment(
    client: MlflowClient, experiment: Experiment, manifest: Manifest, privacy: PrivacyFilter
) -> None:
    """Update the description tags of `experiment`, since a relaunch may add seeds or parameters."""
    for name, value in _build_description_tags(manifest, privacy).items():
        if experiment.tags.get(name) != value:
            client.set_experiment_tag(experiment.experiment_id, name, value)


def create_experiment(
    client: MlflowClient, uri: str, directory: Path, manifest: Manifest, privacy: PrivacyFilter
) -> str:
    """Create the experiment, named after `directory` and numbered if needed. Return its id."""
    name = privacy.redact_text(
        f"{manifest.confirms} confirm" if manifest.confirms else directory.name
    )
    if manifest.synthetic:
        name += " (synthetic)"
    existing_names = {
        experiment.name
        for experiment in iter_search_results(client.search_experiments, ViewType.ALL)
    }
    candidates = [name, *(f"{name} ({number})" for number in range(2, len(existing_names) + 2))]
    note = "\n\n".join(filter(None, [manifest.space.description, manifest.space.notes]))
    tags = {
        SWEEP_TAG: manifest.id,
        **_build_description_tags(manifest, privacy),
        "mlflow.note.content": privacy.redact_text(note),
        "mlflow.experimentKind": "custom_model_development",
    }
    unique_name = next(candidate for candidate in candidates if candidate not in existing_names)
    return client.create_experiment(
        unique_name, resolve_artifact_location(uri, directory, manifest.id), tags
    )


def _build_description_tags(manifest: Manifest, privacy: PrivacyFilter) -> dict[str, str]:
    about = {
        field: privacy.redact_value(value) for field, value in describe_sweep(manifest).items()
    }
    # The directions are keywords, also if a patient is called Max.
    about["objective"] = dict(zip(about["objective"], manifest.objective.values(), strict=True))
    return {ABOUT_TAG: json.dumps(about), VIEW_TAG: build_shared_view(manifest, privacy)}
