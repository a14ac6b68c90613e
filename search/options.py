"""The flags that control where and how trials run. None of them changes a sweep's fingerprint."""

import math
import re
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from search.errors import UsageError

_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}


@Parameter(name="*", group="Where and how trials run")
@dataclass(frozen=True)
class Options:
    """
    Parameters
    ----------
    tracking_uri
        MLflow store. Default: the sweep's own, else MLFLOW_TRACKING_URI, else ./mlflow.db.
    share_patient_data
        Also send images of scans, patient ids, paths and a model's logs and tables to a
        tracking server.
    address
        Ray cluster to join, as HOST:PORT or auto. Default: a private one on this machine.
    storage
        Shared directory or s3:// URI for checkpoints. Default: the sweep directory.
    abandon_storage
        With a new --storage, leave behind the old one's checkpoints and weights.
    gpus_per_trial
        A fraction runs several trials on each GPU. Default: from a trial's measured memory.
    cpus_per_trial
        Default: enough to fill the machine.
    concurrency
        The maximum number of concurrent trials.
    wait_for_nodes
        Wait for an autoscaler to add nodes, instead of failing if no node has the resources.
    timeout
        Stop resumably after this long, such as 90m or 2h.
    trial_timeout
        Fail a trial that takes longer than this.
    retry_failed
        Rerun the trials that crashed.
    keep_results
        Continue although your model's source files have been edited.
    keep_weights
        Delete the weights of all but the baseline and this many best configurations. With a
        budget any configuration may still win, so only those that diverged lose theirs.
    """

    tracking_uri: str | None = None
    share_patient_data: bool = False
    address: Annotated[str | None, Parameter(env_var="RAY_ADDRESS")] = None
    storage: str | None = None
    abandon_storage: bool = False
    gpus_per_trial: float | None = None
    cpus_per_trial: int | None = None
    concurrency: int | None = None
    wait_for_nodes: bool = False
    timeout: str | None = None
    trial_timeout: str | None = None
    retry_failed: bool = False
    keep_results: bool = False
    keep_weights: int | None = None

    @property
    def cluster(self) -> str | None:
        """The address of the cluster to join, or None for a private Ray on this machine."""
        return None if self.address in ("", "local") else self.address

    @property
    def timeout_seconds(self) -> float:
        return _parse_duration("--timeout", self.timeout)

    @property
    def trial_timeout_seconds(self) -> float:
        return _parse_duration("--trial-timeout", self.trial_timeout)

    def validate(self) -> None:
        """Raise UsageError if a flag has an invalid value."""
        _parse_duration("--timeout", self.timeout)
        if not self.trial_timeout_seconds:
            raise UsageError("--trial-timeout must be more than 0.")
        if self.wait_for_nodes and not self.cluster:
            raise UsageError("--wait-for-nodes needs --address: no node can join an embedded Ray.")
        for flag, count, minimum in (
            ("--keep-weights", self.keep_weights, 0),
            ("--cpus-per-trial", self.cpus_per_trial, 1),
            ("--concurrency", self.concurrency, 1),
        ):
            if count is not None and count < minimum:
                raise UsageError(f"{flag} must be {minimum} or more, not {count}.")
        gpus = self.gpus_per_trial
        if gpus and not (0.01 <= gpus <= 1 or (gpus > 1 and gpus % 1 == 0)):
            raise UsageError(
                "--gpus-per-trial must be 0, a fraction from 0.01 to 1, or a whole number, "
                f"not {gpus:g}."
            )


DEFAULTS = Options()


def _parse_duration(flag: str, duration: str | None) -> float:
    """Return the seconds in a `duration` such as 1h30m, or infinity for None."""
    if duration is None:
        return math.inf
    text, number = duration.lower().replace(" ", ""), r"(\d+(?:\.\d+)?)"
    if not re.fullmatch(rf"({number}[dhms])+|{number}", text):
        raise UsageError(f'{flag} should be like 45s, 90m or 1h30m, not "{duration}".')
    return sum(
        float(n) * _SECONDS_PER_UNIT[unit] for n, unit in re.findall(f"{number}([dhms]?)", text)
    )
