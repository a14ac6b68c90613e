"""Reads users' text files, writes files atomically, and encodes CSV safely for spreadsheets."""

import contextlib
import csv
import io
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from trainables.errors import InputError

TEMPORARY_SUFFIX = ".draft"
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def expand_path(path: str | Path) -> Path:
    """Return `path` with a leading ~ expanded, as the shell would."""
    return Path(os.path.expanduser(path))


def get_cache_directory() -> Path:
    """Return the root of the cache, which may not exist yet."""
    root = os.environ.get("MEDSWEEP_CACHE") or platformdirs.user_cache_dir("medsweep")
    return expand_path(root).absolute()


@contextlib.contextmanager
def restrict_permissions() -> Iterator[None]:
    """Deny other accounts access to what this process and its children create meanwhile.

    The umask also covers the files of SQLite, MLflow and models, and changes no existing file. It
    is shared by all threads, so use this around a whole command and not around one write.
    """
    previous = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(previous)


def read_json(path: Path) -> Any:
    """Read a user's JSON file, or raise an InputError that names it."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: is not valid JSON ({error}).") from None


def read_text(path: Path) -> str:
    """Read a user's UTF-8 file, or raise an InputError that names it."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it again as UTF-8.") from None


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` so that a kill, a full disk or a second writer leaves no partial file."""
    temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")
    try:
        with temporary_path.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def encode_csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> bytes:
    """Return the rows as CSV. `columns` come first, then any others in order of appearance."""
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, names))
    writer.writerows([_escape_formula(row.get(name)) for name in names] for row in rows)
    return text.getvalue().encode()


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula.

    Text that already has apostrophes before a formula gets one more. A reader can therefore recover
    every cell exactly, by removing one apostrophe from each cell that matches `_FORMULA`.
    """
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return value
