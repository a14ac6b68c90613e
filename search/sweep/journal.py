"""All code that depends on the format of Optuna's journal file, which is not public.

Each line is a JSON object with an `op_code`. A trial's id is its index among the lines that create
trials, and the other lines refer to it by that id.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from search.errors import UsageError
from trainables.files import write_atomically

JOURNAL = "study.journal"
DAMAGED_COPY = "study.journal.damaged"

Entry = dict[str, Any]

_CREATE_STUDY, _CREATE_TRIAL, _SET_STATE = 0, 4, 6
_SUCCESSFUL_STATES = (1, 2)  # complete, pruned
# Nearly all lines record an epoch, in two lines: its objective for the pruner, then its metrics.
_EPOCH_LINE = re.compile(
    rb'\{"op_code":[78],"worker_id":"[^"]*","trial_id":(\d+),(?:"step"|("user_attr":\{"epoch ))'
)


class MemoryJournal(BaseJournalBackend):
    """An in-memory copy of a journal. Appended entries are never written to the file."""

    def __init__(self, lines: list[bytes]) -> None:
        self.lines = lines

    def read_logs(self, log_number_from: int) -> Iterable[Entry]:
        return map(json.loads, self.lines[log_number_from:])

    def append_logs(self, logs: list[Entry]) -> None:
        self.lines += [json.dumps(entry).encode() for entry in logs]


def iter_complete_lines(path: Path) -> Iterable[bytes]:
    """Yield a journal's lines, except a last one that is still being written."""
    if path.exists():
        with path.open("rb") as journal:
            yield from (line for line in journal if line.endswith(b"\n"))


def read_compacted_lines(path: Path) -> list[bytes]:
    """Return a journal's lines with only the latest epoch of each trial, for faster parsing."""
    lines: list[bytes] = []
    line_indices: dict[bytes, int] = {}  # by trial id, the index of its epoch line in `lines`
    for line in iter_complete_lines(path):
        epoch = _EPOCH_LINE.match(line)
        # Damaged lines are retained, so that the reader reports them.
        if not epoch or b"\0" in line or not line.endswith(b"}\n"):
            lines.append(line)
            continue
        trial_id, has_metrics = epoch.groups()
        if has_metrics and trial_id in line_indices:
            lines[line_indices[trial_id]] = line
        elif has_metrics:
            line_indices[trial_id] = len(lines)
            lines.append(line)
    return lines


def recover_from_kill(path: Path) -> None:
    """Remove the stale lock and partial last line that a killed process may have left.

    Optuna would append to a half-written last line, and wait 30 s for a dead writer's lock.
    """
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)
    size, last_line = 0, None
    for last_line in iter_complete_lines(path):
        size += len(last_line)
    if (
        last_line and _parse_entry(last_line) is None
    ):  # Optuna silently ignores damage in the last line
        raise build_damage_error(path)
    with path.open("ab") as journal:
        journal.truncate(size)


def build_damage_error(path: Path) -> UsageError:
    """Return the error for a journal that Optuna cannot read, with the line number and remedy."""
    damaged_numbers = (
        n
        for n, line_number in enumerate(iter_complete_lines(path), start=1)
        if _parse_entry(line_number) is None
    )
    line_number = next(damaged_numbers, None)
    location = f"{path}, line {line_number}," if line_number else str(path)
    return UsageError(
        f"{location} is damaged. Run `medsweep repair {path.parent}` to remove the damaged lines. "
        "Unaffected trials are kept, and the next launch trains the others again."
    )


def repair_journal(path: Path, study_name: str, directions: list[int]) -> int:
    """Rewrite the journal at `path` without its damaged lines, and return their count.

    A trial that lost an epoch is rolled back to the previous epoch. The original file is saved as
    `DAMAGED_COPY`.
    """
    entries = [_parse_entry(line) for line in iter_complete_lines(path)]
    valid_entries = [entry for entry in entries if entry is not None]
    study = {"op_code": _CREATE_STUDY, "worker_id": "repair", "study_name": study_name}
    repaired = [study | {"directions": directions}]
    for new_id, (creation, *changes) in enumerate(_group_by_trial(valid_entries)):
        attributes = creation["user_attrs"] | {"attempt": new_id}
        repaired.append(creation | {"user_attrs": attributes})
        repaired += [change | {"trial_id": new_id} for change in _iter_until_gap(creation, changes)]
    damaged_count = len(entries) - len(valid_entries)
    # Each adds such a line.
    launch_count = sum(entry["op_code"] == _CREATE_STUDY for entry in valid_entries)
    if not damaged_count and len(repaired) - 1 >= len(entries) - launch_count:
        return 0
    write_atomically(path.with_name(DAMAGED_COPY), path.read_bytes())
    lines = [json.dumps(entry, separators=(",", ":")) + "\n" for entry in repaired]
    write_atomically(path, "".join(lines).encode())
    return max(1, damaged_count)  # a deleted line is only detectable as a gap


def _group_by_trial(entries: list[Entry]) -> list[list[Entry]]:
    """Group entries by trial, each group starting with the entry that created the trial."""
    creations: dict[int, Entry] = {}
    changes = defaultdict(list)
    trial_id = highest_number = -1
    for entry in entries:
        if entry["op_code"] == _CREATE_TRIAL:
            attributes = entry["user_attrs"]
            # Format 1 did not store the id, but a gap in the numbers shows how many were lost.
            step = max(1, attributes["trial"] - highest_number)
            trial_id = attributes.get("attempt", trial_id + step)
            highest_number = max(highest_number, attributes["trial"])
            creations[trial_id] = entry
        elif "trial_id" in entry:
            changes[entry["trial_id"]].append(entry)
    return [[creation, *changes[id_]] for id_, creation in creations.items()]


def _iter_until_gap(creation: Entry, changes: list[Entry]) -> Iterable[Entry]:
    """Yield a trial's `changes`, stopping at the first one that follows a lost epoch."""
    epoch_count = sum(name.startswith("epoch ") for name in creation["user_attrs"])
    last_metrics = creation["user_attrs"].get(f"epoch {epoch_count}", {}).get("metrics", {})
    pending_step = False  # an epoch's objective has been read, but not yet its metrics
    for change in changes:
        for name, value in change.get("user_attr", {}).items():
            if name.startswith("epoch "):
                if name != f"epoch {epoch_count + 1}":
                    return
                epoch_count, last_metrics, pending_step = epoch_count + 1, value["metrics"], False
        pending_step = pending_step or "step" in change
        if change["op_code"] == _SET_STATE and change["state"] in _SUCCESSFUL_STATES:
            scores_match = all(value in last_metrics.values() for value in change["values"] or [])
            if pending_step or not scores_match:
                return
        yield change


def _parse_entry(line: bytes) -> Entry | None:
    """Return the entry in `line`, or None if the line is damaged."""
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and {"op_code", "worker_id"} <= entry.keys() else None
