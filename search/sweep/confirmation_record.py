"""What `medsweep confirm` stores: its verdict, and every test-set evaluation.

The field names of these models are JSON keys in stored sweeps, so they cannot be renamed.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from search.errors import UsageError
from search.sweep import migration
from search.sweep.directory import write_json
from search.sweep.trial import compute_digest
from trainables.files import read_json

CONFIRMATION = "confirm.json"
TEST_TABLE = "test_table"  # the stem; each output format adds its suffix
TEST_ROWS = "test_rows"  # a directory outside `trials/`, whose files would be uploaded to MLflow
# The log of test-set evaluations. It is outside the reruns' directory, so it survives its deletion.
_TEST_USES_FILE = "looks.json"


class Finalist(BaseModel):
    """A configuration's scores over its reruns. A score that was not measured is None."""

    configuration: str
    variant: str
    params: dict[str, Any]
    validation: float
    test: float | None = None
    test_by_seed: list[float] | None = None


class TestScore(BaseModel):
    """A configuration's mean score on test patients, with its 95% interval if it has one."""

    configuration: str
    label: str
    is_baseline: bool
    metric: str  # without "val/", such as "dice"
    group: str  # "" for all patients
    patients: int  # the patient count
    mean: float | None
    low: float | None
    high: float | None
    interval_note: str | None = None  # the remedy, if the interval was too wide to be shown


class Result(BaseModel):
    """A comparison with the baseline. In every difference, positive is better than the baseline."""

    verdict: Literal["better", "worse", "no_detectable_difference", "baseline_is_best"]
    sentence: str  # the verdict as a message for the user
    metric: str
    difference: float | None  # between `chosen` and `against`
    interval: tuple[float, float] | None
    test_patients: int
    chosen: Finalist  # the best on validation
    against: Finalist  # the baseline
    challenger: Finalist | None  # the best candidate on validation, excluding the baseline
    validation_difference: float | None  # between `challenger` and `against`
    test_table: list[TestScore] = []  # all patients first, and the objective first among metrics
    test_by_trial: dict[str, dict[str, float]] = {}  # each rerun's scores, by its key
    test_rows: str | None = None  # the file of per-scan scores, relative to the sweep directory
    epochs: int | None = None  # the reruns' max epochs, if they differ from the sweep's


class TestUse(BaseModel):
    """One test-set evaluation. It is saved, without `result`, before the scores are computed."""

    time: str
    label: str
    configuration: str
    baseline: str
    seeds: list[int]
    folds: list[int] = []  # of the models that `evaluate` used; a rerun's follows from its seed
    epochs: int | None = None  # as in `Result`
    command: Literal["confirm", "evaluate"] = "confirm"
    result: Result | None = None  # only `confirm` has one

    @property
    def key(self) -> str:
        """A hash that is equal only for evaluations of the same models."""
        return compute_digest(self.model_dump(exclude={"time", "label", "result"}))

    def has_same_models(self, other: "TestUse") -> bool:
        """Return whether `other` evaluated the same models."""
        return self.key == other.key

    def summarize(self) -> "TestUseSummary":
        verdict: str | None = self.result.verdict if self.result else None
        if self.command == "evaluate":
            verdict = "scored by evaluate"
        interval = self.result.interval if self.result else None
        label = f"{self.label} at {self.epochs} epochs" if self.epochs else self.label
        return TestUseSummary(
            time=self.time, label=label, seeds=self.seeds, verdict=verdict, interval=interval
        )


class TestUseSummary(BaseModel):
    """A test-set evaluation as `confirm.json` lists it."""

    time: str
    label: str
    seeds: list[int] = []
    verdict: str | None
    interval: tuple[float, float] | None
    sweep: str | None = None  # the sweep's name, if another sweep ran the evaluation


class Confirmation(Result):
    """The content of `confirm.json`."""

    seeds: list[int]
    synthetic: bool
    contenders: list[str]  # the ids of the candidates that were rerun, excluding the baseline
    looks: list[TestUseSummary]  # every test-set evaluation so far, in time order
    identical_reruns: bool = False  # set when a later `confirm` finds that the seed had no effect


def read_test_uses(directory: Path) -> list[TestUse]:
    def parse_uses(stored: Any) -> list[TestUse]:
        return [TestUse.model_validate(migration.migrate_test_use(use)) for use in stored]

    return _read_record(directory / _TEST_USES_FILE, parse_uses) or []


def write_test_uses(directory: Path, uses: list[TestUse]) -> None:
    write_json(
        directory / _TEST_USES_FILE,
        [use.model_dump() for use in sorted(uses, key=lambda use: use.time)],
    )


def read_confirmation(directory: Path) -> Confirmation | None:
    def parse_confirmation(stored: Any) -> Confirmation:
        return Confirmation.model_validate(migration.migrate_verdict(stored))

    return _read_record(directory / CONFIRMATION, parse_confirmation)


def write_confirmation(directory: Path, confirmation: Confirmation) -> None:
    write_json(directory / CONFIRMATION, confirmation.model_dump())


def _read_record[T](path: Path, parse: Callable[[Any], T]) -> T | None:
    """Return `parse` applied to the JSON at `path`, or None if the file does not exist."""
    if not path.exists():
        return None
    try:
        return parse(read_json(path))
    except (ValueError, LookupError, TypeError):
        raise UsageError(
            f"{path} is damaged. Restore it, or delete it and run `medsweep confirm` again."
        ) from None
