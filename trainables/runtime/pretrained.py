"""Loads the weights that a model's `Pretrained` parameters refer to."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from trainables import config as settings
from trainables.contract import PRETRAINED_MARK
from trainables.runtime import checkpoints

PretrainedSources = Mapping[
    str, Sequence[bytes]
]  # the saved weights of each fold, by the sweep's path


def list_pretrained_parameters(config_class: type) -> list[str]:
    """Return the names of the parameters whose type is `Pretrained`."""
    return settings.find_marked_fields(config_class, PRETRAINED_MARK)


def load_pretrained_weights(
    config: Any, sources: PretrainedSources, fold: int
) -> dict[str, dict[str, Any]]:
    """Return a new copy of the weights of `fold` for each `Pretrained` parameter that is set."""
    paths = {name: attrgetter(name)(config) for name in list_pretrained_parameters(type(config))}
    return {
        name: checkpoints.deserialize_state(sources[path][fold])
        for name, path in paths.items()
        if path
    }
