"""Matches the sources of pretrained weights by content, since their paths change with a move.

A sweep keeps the path under which it first stored each source. That path is the parameter's value
in its study, and only a name: the weights come from the sweep's own copy.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from search.scheduler.plan import Plan
from search.sweep.manifest import WarmStartSweep
from spaces.loader import SpaceFile
from spaces.schema import Space
from trainables.runtime.pretrained import list_pretrained_parameters

Digests = Mapping[str, Sequence[str]]  # by path, a hash of the weights for each fold


def match_source_paths(current: Digests, stored: Digests) -> dict[str, str]:
    """Map each path in `current` to the canonical path of its weights, where the two differ.

    The canonical path is the one in `stored` with the same weights, or else the first such path in
    `current`. A path with other weights than it has in `stored` is never assigned to another
    source.
    """

    def get_content(digests: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(digests))  # without the repeats for further folds

    contents = {path: get_content(digests) for path, digests in current.items()}
    stored_contents = {path: get_content(digests) for path, digests in stored.items()}
    names: dict[str, str] = {}
    for content in dict.fromkeys(contents.values()):
        paths = [path for path in contents if contents[path] == content]
        stored_paths = [
            path
            for path in stored_contents
            if stored_contents[path] == content
            and contents.get(path, content) in stored_contents.values()
        ]
        unused = iter([path for path in stored_paths if path not in paths])
        for path in paths:
            if path not in stored_paths:
                names[path] = next(unused, (stored_paths or paths)[0])
    return {path: name for path, name in names.items() if path != name}


def rename_sources(plan: Plan, names: Mapping[str, str]) -> SpaceFile:
    """Return the plan's space file, with each path of a `Pretrained` parameter as in `names`."""
    table, parameters = plan.space.model_dump(), list_pretrained_parameters(plan.trainable.Config)
    for params in (table["params"], table["baseline"] or {}, *table["variants"]):
        params.update(_rename_params(params, parameters, names))
    return replace(plan.space_file, space=Space.model_validate(table))


def rename_warm_start_sources(
    warm_start: WarmStartSweep | None, plan: Plan, names: Mapping[str, str]
) -> WarmStartSweep | None:
    """Return the `--from` results `warm_start`, with `Pretrained` paths replaced as in `names`."""
    if warm_start is None:
        return None
    parameters = list_pretrained_parameters(plan.trainable.Config)
    results = [
        result.model_copy(update={"params": _rename_params(result.params, parameters, names)})
        for result in warm_start.results
    ]
    return warm_start.model_copy(update={"results": results})


def _rename_params(
    params: Mapping[str, Any], parameters: Collection[str], names: Mapping[str, str]
) -> dict[str, Any]:
    def rename_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(dict.fromkeys(map(rename_value, value)))
        if isinstance(value, dict):
            return {k: v if k == "when" else rename_value(v) for k, v in value.items()}
        return names.get(value, value)

    return {name: rename_value(v) if name in parameters else v for name, v in params.items()}
