"""Puts a confirmation's verdict and test scores in MLflow."""

import json

from mlflow.entities import Metric, Run, RunTag

from analysis.mlflow_store.schema import (
    CONFIGURATION_TAG,
    KEY_TAG,
    encode_name,
    iter_search_results,
)
from search.sweep.confirmation_record import Confirmation
from search.sweep.manifest import Manifest
from search.tracking.experiment import find_experiment
from search.tracking.long_tags import MAX_TAG_LENGTH, write_record
from search.tracking.privacy import PrivacyFilter
from search.tracking.store import open_client

_TABLE_TAG = "medsweep.test_table"
_TEXT_FIELDS = ("label", "metric", "group")  # of a `TestScore`


def publish_verdict(uri: str, reruns: Manifest, confirmation: Confirmation, note: str) -> None:
    """Put the verdict and the test scores on the reruns' experiment, and on the tested runs.

    `note` becomes the experiment's description. Only scores of several patients together are sent.
    """
    client = open_client(uri)
    experiment = find_experiment(client, reruns)
    if experiment is None:
        raise LookupError("it has no experiment for the reruns")
    experiment_id = experiment.experiment_id
    privacy = PrivacyFilter.from_manifest(uri, reruns)
    table = [
        score.model_dump()
        | {field: privacy.redact_text(getattr(score, field)) for field in _TEXT_FIELDS}
        for score in confirmation.test_table
        if score.patients > 1 or not score.group
    ]
    note = privacy.redact_text(note)
    if len(note) > MAX_TAG_LENGTH:
        note = note[:MAX_TAG_LENGTH].rpartition("\n")[0]
    tags = {
        "verdict": confirmation.verdict,
        "difference": json.dumps(confirmation.difference),
        "interval": json.dumps(confirmation.interval),
        "epochs": str(reruns.space.epochs),
        "mlflow.note.content": note,
    }
    for name, value in tags.items():
        client.set_experiment_tag(experiment_id, name, value)
    write_record(client, experiment_id, _TABLE_TAG, table)
    for run in iter_search_results(client.search_runs, [experiment_id]):
        is_chosen = run.data.tags.get(CONFIGURATION_TAG) == confirmation.chosen.configuration
        run_tags = {"verdict": confirmation.verdict, "chosen": str(is_chosen).lower()}
        client.log_batch(
            run.info.run_id,
            _list_new_scores(run, confirmation, reruns.space.epochs, privacy),
            tags=[RunTag(name, value) for name, value in run_tags.items()],
            synchronous=True,
        )


def _list_new_scores(
    run: Run, confirmation: Confirmation, step: int, privacy: PrivacyFilter
) -> list[Metric]:
    """Return the test scores of a run's trial that the run does not have yet."""
    scores = confirmation.test_by_trial.get(run.data.tags.get(KEY_TAG, ""), {})
    scores_by_name = {
        encode_name(f"test/{privacy.redact_text(name)}"): value for name, value in scores.items()
    }
    time = run.info.end_time or run.info.start_time
    return [
        Metric(name, value, time, step)
        for name, value in scores_by_name.items()
        if name not in run.data.metrics
    ]
