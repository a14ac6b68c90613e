"""Keeps a JSON record of any length in an experiment's tags."""

import json
from typing import Any

from mlflow import MlflowClient

MAX_TAG_LENGTH = 4000  # MLflow's limit is 5,000 characters, so a record is spread over several tags


def write_record(client: MlflowClient, experiment_id: str, tag: str, record: Any) -> None:
    """Write JSON in parts, as the tags `TAG.0`, `TAG.1` and so on. `TAG` holds their count."""
    text = json.dumps(record)
    starts = range(0, len(text), MAX_TAG_LENGTH)
    for index, start in enumerate(starts):
        part = text[start : start + MAX_TAG_LENGTH]
        client.set_experiment_tag(experiment_id, f"{tag}.{index}", part)
    client.set_experiment_tag(experiment_id, tag, str(len(starts)))


def read_record(tags: dict[str, str], tag: str) -> Any:
    """Return the record that `write_record` stored under `tag`, or None if there is none."""
    if tag not in tags:
        return None
    return json.loads("".join(tags[f"{tag}.{index}"] for index in range(int(tags[tag]))))
