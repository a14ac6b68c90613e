"""The tags, names and values that the writer and the readers of an MLflow store share.

This module does not import MLflow, so it is fast to import.
"""

import ast
import hashlib
import math
import posixpath
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

# With score = "best", each metric of the best epoch is logged again under this prefix.
BEST_PREFIX = "best/"
SWEEP_TAG, ABOUT_TAG = "medsweep.sweep", "medsweep.about"  # of an experiment
POOLED_TAG = "medsweep.pooled"  # of the last run of a seed's folds: the objectives over them all
KEY_TAG, CONFIGURATION_TAG = "medsweep.key", "medsweep.configuration"  # of a run

_MAX_KEY_LENGTH = 250
_WORDS = {
    "<": "lt",
    ">": "gt",
    "=": "eq",
    "@": "at",
    "%": "pct",
    "+": "plus",
    "*": "star",
    ",": "comma",
    "(": "lpar",
    ")": "rpar",
    "[": "lsqb",
    "]": "rsqb",
    ":": "colon",
    ".": "dot",
    "": "empty",
}
_CHARACTERS = {word: character for character, word in _WORDS.items()}
# Release 0.2.0 never wrote a colon in a name, so the names in its stores decode to themselves.
_ESCAPE = re.compile(rf":({'|'.join(_CHARACTERS)}|u(?:10|[0-9a-f])?[0-9a-f]{{4}}):")
_TRUNCATED = re.compile(r":cut-[0-9a-f]{16}:$")
# In a part of a name between slashes: a character that MLflow rejects, a colon, a leading dot, or
# the empty string.
_TO_ESCAPE = re.compile(r"[^\w .-]|\A\.|\A\Z")


def encode_name(name: str) -> str:
    """Return the MLflow key for a metric or a parameter. Different names get different keys.

    A name that MLflow accepts is unchanged, unless it contains an escape sequence. In other names,
    each rejected character is escaped: `dice>5mm` becomes `dice:gt:5mm`. A key that would be too
    long is truncated and ends in a hash, and only such a key cannot be decoded.
    """
    key = name
    if not _is_accepted(name) or _ESCAPE.search(name) or _TRUNCATED.search(name):
        key = "/".join(_TO_ESCAPE.sub(_encode_escape, part) for part in name.split("/"))
    if len(key) <= _MAX_KEY_LENGTH:
        return key
    suffix = f":cut-{hashlib.sha256(key.encode()).hexdigest()[:16]}:"
    return key[: _MAX_KEY_LENGTH - len(suffix)] + suffix


def decode_name(name: str) -> str:
    """Invert `encode_name`. A truncated key is returned unchanged."""
    return name if _TRUNCATED.search(name) else _ESCAPE.sub(_decode_escape, name)


def _is_accepted(name: str) -> bool:
    """Return whether MLflow allows the characters of a name, and the name as a relative path."""
    is_normalized_path = posixpath.normpath(name) == name != "." and not name.startswith(
        ("..", "/")
    )
    return is_normalized_path and re.fullmatch(r"[\w /.:-]+", name) is not None


def _encode_escape(match: re.Match[str]) -> str:
    character = match[0]
    return f":{_WORDS[character]}:" if character in _WORDS else f":u{ord(character):04x}:"


def _decode_escape(match: re.Match[str]) -> str:
    word = match[1]
    return _CHARACTERS[word] if word in _CHARACTERS else chr(int(word[1:], 16))


def encode_param(value: Any) -> str:
    """Return a parameter's value as the text that MLflow keeps.

    Text that would be read back as something else, such as "1" or "None", is put in quotes.
    """
    if isinstance(value, str) and decode_param(value) != value:
        return repr(value)
    return str(value)


def decode_param(text: str) -> Any:
    """Return the value that `encode_param` made this text from."""
    if text in ("inf", "-inf", "nan"):
        return float(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of text such as "1if"
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def decode_metric(value: float) -> float:
    """Return a metric as it was logged. MLflow stores infinity as the largest float."""
    return math.copysign(math.inf, value) if abs(value) == sys.float_info.max else value


def iter_search_results(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Yield the results of every page of the paginated MLflow call `search(*arguments)`."""
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page
