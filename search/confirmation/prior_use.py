"""Checks which scans passed to `evaluate` a sweep has used, and records test-set evaluations."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from search.driver.pretraining import read_source_scans
from search.driver.stored_scans import index_patients_by_digest, read_scan_hashes
from search.driver.trained_models import ChosenModel, Ensemble
from search.errors import UsageError
from search.selection.labels import format_label
from search.sweep.confirmation_record import TestUse, read_test_uses, write_test_uses
from search.sweep.directory import lock_directory, read_splits
from search.sweep.manifest import Manifest
from trainables.data.inspection import DatasetIndex
from trainables.data.known_patients import get_brats_person_id, get_person_id
from trainables.data.scans import Scan
from trainables.errors import format_names


@dataclass(frozen=True)
class PriorUse:
    """The overlap between the scans to evaluate and the sweep's held-out patients."""

    warnings: list[str]
    has_test_patients: bool


def check_prior_use(
    directory: Path, manifest: Manifest, ensemble: Ensemble, dataset_index: DatasetIndex
) -> PriorUse:
    """Return how the sweep used the scans in `dataset_index`.

    Raise UsageError if a model of `ensemble` was trained or pre-trained on any of them.
    """
    splits = read_splits(directory)
    train_patients = {p for trial in ensemble.trials for p in splits[trial.spec.fold]["train"]}
    test_patients = set(splits[0]["test"])
    all_patients = {patient for split in splits for part in split.values() for patient in part}
    hashes = read_scan_hashes(directory, manifest)
    unhashed_patients = all_patients - hashes.keys()
    patient_by_digest = index_patients_by_digest(hashes)

    def find_patient(scan: Scan) -> str | None:
        """Return the id of the sweep's patient that `scan` belongs to, or None."""
        by_id = scan.patient if scan.patient in unhashed_patients else None
        return patient_by_digest.get(dataset_index.summaries[scan].voxel_digest, by_id)

    def list_scan_names(patients: set[str]) -> list[str]:
        person_ids = set(map(get_person_id, patients)) - {None}
        return [
            scan.name
            for scan in dataset_index.scans
            if find_patient(scan) in patients
            or (get_brats_person_id(scan.name) or get_person_id(scan.patient)) in person_ids
        ]

    # The launch has already checked that no pre-training source used the held-out patients.
    pretraining_digests = read_source_scans(directory, manifest) - patient_by_digest.keys()
    pretraining_scans = [
        s.name
        for s in dataset_index.scans
        if dataset_index.summaries[s].voxel_digest in pretraining_digests
    ]
    if names := list_scan_names(train_patients) + pretraining_scans:
        hint = "Remove them from --data."
        if unhashed_patients:
            hint += " They were matched by patient id, so rename them if they are other people."
        raise UsageError(
            f"The model was trained on {len(names)} of these scans, or on other scans of the same "
            "people, so their scores would not measure performance on new patients: "
            f"{format_names(names)}. {hint}"
        )
    warnings = []
    if unhashed_patients:
        warnings.append(
            "This sweep has no hashes of its scans, and some of the scans have been moved or "
            "deleted. So only their patient ids were compared, which misses a renamed training "
            "scan."
        )
    if names := list_scan_names(all_patients - test_patients):
        warnings.append(
            f"{len(names)} of these scans are of the sweep's validation patients, which were used "
            f"to select the model, so their scores are optimistic: {format_names(names)}."
        )
    if names := [
        s.name for s in dataset_index.scans if find_patient(s) is None and s.patient in all_patients
    ]:
        warnings.append(
            f"{len(names)} of these scans are new, but have the id of one of the sweep's patients: "
            f"{format_names(names)}. If those are the same people, this is no independent test."
        )
    return PriorUse(warnings, bool(list_scan_names(test_patients)))


def record_test_use(directory: Path, chosen: ChosenModel, ensemble: Ensemble) -> int:
    """Record a test-set evaluation, and return the number recorded so far.

    Repeated evaluations of the same models count once.
    """
    epochs = chosen.trial.spec.fidelity.epochs
    use = TestUse(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        label=format_label(chosen.manifest, chosen.trial),
        configuration=chosen.trial.configuration.id,
        baseline="",
        seeds=[trial.spec.seed for trial in ensemble.trials],
        folds=[trial.spec.fold for trial in ensemble.trials],
        epochs=None if epochs == chosen.manifest.space.epochs else epochs,
        command="evaluate",
    )
    with lock_directory(directory):
        uses = read_test_uses(directory)
        if not any(stored_use.has_same_models(use) for stored_use in uses):
            uses.append(use)
            write_test_uses(directory, uses)
    return len(uses)
