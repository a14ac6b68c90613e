"""Reads a complete trial's final weights from its sweep's storage."""

from typing import Any

from search.errors import UsageError
from search.sweep.storage import Storage
from search.sweep.trial import TrialSummary
from trainables.errors import DamagedFileError
from trainables.runtime import checkpoints


def read_weights(storage: Storage, trial: TrialSummary, hint: str) -> tuple[bytes, dict[str, Any]]:
    """Return the bytes of the weights file of `trial`, and the state that it contains.

    Raise UsageError, with `hint` appended to the message, if the file is missing or damaged.
    """
    name, subject = (
        checkpoints.get_weights_filename(trial.key),
        f"The weights of trial {trial.number}",
    )
    content = storage.read(name)
    if content is None:
        raise UsageError(f"{subject} are no longer in {storage}. {hint}")
    try:
        return content, checkpoints.deserialize_state(content)
    except DamagedFileError:
        raise UsageError(
            f"{subject} are damaged: {storage}/{name}. Restore that file from a backup. {hint}"
        ) from None
