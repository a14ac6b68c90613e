"""Shares the record of test-set evaluations ("uses") between the sweeps of one MLflow store.

Patients are identified only by hashes of their files, so the store receives no patient id.
"""

from collections.abc import Collection, Sequence
from typing import Any

from mlflow.entities import ViewType

from analysis.mlflow_store.schema import iter_search_results
from search.sweep.confirmation_record import TestUseSummary
from search.sweep.manifest import Manifest
from search.tracking.experiment import find_experiment
from search.tracking.long_tags import read_record, write_record
from search.tracking.privacy import PrivacyFilter
from search.tracking.store import open_client

_USES_TAG = "medsweep.test_uses"


def sync_test_uses(
    uri: str, reruns: Manifest, hashes: Collection[str], local_uses: Sequence[TestUseSummary]
) -> list[TestUseSummary]:
    """Publish `local_uses`, and return the uses of other sweeps that share a test patient.

    They are stored on the experiment of `reruns`. `hashes` identify this sweep's test patients.
    """
    client = open_client(uri)
    experiment = find_experiment(client, reruns)
    redact_value = PrivacyFilter.from_manifest(uri, reruns).redact_value
    published = [use.model_copy(update={"label": redact_value(use.label)}) for use in local_uses]
    if experiment:
        uses = [use.model_dump() | {"sweep": redact_value(reruns.confirms)} for use in published]
        record = {"hashes": sorted(hashes), "uses": uses}
        write_record(client, experiment.experiment_id, _USES_TAG, record)

    # A copy of a sweep carries the uses of its original, which must count once.
    visited_keys, other_uses = {_get_use_key(use) for use in (*local_uses, *published)}, []
    for other in iter_search_results(client.search_experiments, ViewType.ALL):
        if experiment and other.experiment_id == experiment.experiment_id:
            continue
        record = read_record(other.tags, _USES_TAG)
        if record and not set(hashes).isdisjoint(record["hashes"]):
            for use in map(TestUseSummary.model_validate, record["uses"]):
                if _get_use_key(use) not in visited_keys:
                    visited_keys.add(_get_use_key(use))
                    other_uses.append(use)
    return other_uses


def _get_use_key(use: TestUseSummary) -> tuple[Any, ...]:
    """Return what identifies a use, whichever sweep records it."""
    return use.time, use.label, tuple(use.seeds)
