"""Formats validation errors for a space's author: the key, where it was set, and the problem."""

import difflib
import json
from collections.abc import Iterable, Sequence

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from spaces.parameters import FORM_KEYS
from spaces.schema import Screen, ScreenData, Space

_KEYS = {
    "": [*Space.model_fields, "quick"],
    "screen": list(Screen.model_fields),
    "screen.data": list(ScreenData.model_fields),
}


def format_validation_error(error: ValidationError, name: str, overridden: Sequence[str]) -> str:
    """Return one line for each problem in `error`, for the space called `name`.

    `overridden` lists the keys that were set on the command line.
    """
    # A misspelt key is also reported as missing, so unknown keys suppress the other errors.
    unknown = [details for details in error.errors() if details["type"] == "extra_forbidden"]
    lines = (
        _format_error_details(details, name, overridden) for details in unknown or error.errors()
    )
    return "\n".join(dict.fromkeys(lines))


def _format_error_details(details: ErrorDetails, name: str, overridden: Sequence[str]) -> str:
    parts = [str(part) for part in details["loc"] if not str(part).startswith("<")]
    key = ".".join(parts)
    match details["type"]:
        case "extra_forbidden":
            valid = _KEYS.get(".".join(parts[:-1]), list(FORM_KEYS))
            hint = format_suggestion(parts[-1], valid) or f" The keys are {', '.join(valid)}."
            problem = f"is not a key.{hint}"
        case "missing":
            problem = "is missing."
        case "too_short" | "string_too_short":
            problem = "is empty."
        case "value_error":
            problem = f"{details['ctx']['error']}."
        case kind:
            expected = (
                details["msg"]
                .removeprefix("Input ")
                .replace("a valid i", "an i")
                .replace("valid ", "")
            )
            if kind in ("dict_type", "model_type"):
                expected = "should be a table"
            problem = f"{expected}, not {json.dumps(details['input'], default=str)}."
    message = f"{key} {problem}" if key else problem
    return f"{describe_origin(key, name, overridden)}: {message}"


def describe_origin(key: str, name: str, overridden: Sequence[str]) -> str:
    """Return `name`, followed by "on the command line" if `key` was set there."""
    return f"{name}, on the command line" if is_overridden(key, overridden) else name


def is_overridden(key: str, overridden: Sequence[str]) -> bool:
    """Whether the command line set this key, a table that holds it, or a key inside it."""
    return any(
        key == other or key.startswith(f"{other}.") or other.startswith(f"{key}.")
        for other in overridden
    )


def format_suggestion(word: str, valid: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest match to `word` in `valid`, or "" if none."""
    matches = difflib.get_close_matches(word.lower(), list(valid), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
