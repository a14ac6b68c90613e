"""Shortens the paths among a sweep's parameters, since a report must show no full path."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

# One slash alone may be a name, such as a model's on a hub.
_PATH = re.compile(r"[/~]|\.\.?/|[A-Za-z]:\\|.*/.*/")


class PathShortener:
    """Replaces each path in `values` by the shortest suffix that no other of those paths has."""

    def __init__(self, values: Iterable[Any]) -> None:
        paths = set(filter(_PATH.match, _iter_strings(list(values))))
        parts = {path: re.findall(r"[^/\\]+", path) for path in paths}
        parts = {path: path_parts for path, path_parts in parts.items() if len(path_parts) > 1}
        self._shortened_paths = {
            path: _find_unique_suffix(path_parts, list(parts.values()))
            for path, path_parts in parts.items()
        }
        longest_first = sorted(self._shortened_paths, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def __call__(self, value: Any) -> Any:
        """Return text, or lists and dictionaries of it, with the paths shortened."""
        if not self._shortened_paths:
            return value
        if isinstance(value, dict):
            return {name: self(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._shortened_paths[match[0]], value)
        return value


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def _find_unique_suffix(path_parts: list[str], all_paths: list[list[str]]) -> str:
    """Return the shortest suffix of `path_parts` that no other path in `all_paths` ends in."""
    part_count = 1
    while any(
        other != path_parts and other[-part_count:] == path_parts[-part_count:]
        for other in all_paths
    ):
        part_count += 1
    return "/".join(["…", *path_parts[-part_count:]])
