"""Checks, without training, that loading a checkpoint has restored a model completely.

A class that keeps part of its state outside `state_dict`, such as an averaged copy of its weights,
would otherwise resume with no error and end with a wrong score.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trainables.contract import Trainable
from trainables.runtime.scoring import Metrics


def compute_network_checksums(model: Trainable) -> dict[str, float]:
    """Return a checksum of each network among the model's attributes."""
    networks = _find_attributes(model, torch.nn.Module)
    return {name: _sum_absolute_values(network.state_dict()) for name, network in networks.items()}


def compute_attribute_checksums(model: Trainable) -> dict[str, float]:
    """Return a checksum of each network, optimiser and scheduler among the model's attributes."""
    checksums = compute_network_checksums(model)
    for name, optimiser in _find_attributes(model, torch.optim.Optimizer).items():
        checksums[name] = _sum_absolute_values(optimiser.state_dict()["state"])
    for name, scheduler in _find_attributes(model, torch.optim.lr_scheduler.LRScheduler).items():
        checksums[name] = float(getattr(scheduler, "last_epoch", 0))
    return checksums


def find_unrestored_attributes(model: Trainable, saved_checksums: Mapping[str, float]) -> list[str]:
    """Return the attributes of `model` whose checksums differ from `saved_checksums`."""
    checksums = compute_attribute_checksums(model) if saved_checksums else {}
    return [
        name
        for name in saved_checksums
        if name in checksums and _is_different(checksums[name], saved_checksums[name], 1e-9)
    ]


def describe_score_change(
    evaluate: Callable[[int], Metrics],
    recorded: Metrics,
    objectives: Sequence[str],
    tolerance: float,
) -> str | None:
    """Describe an objective in `recorded` that the restored model does not reproduce, if any.

    `evaluate` takes a seed. A score that differs between two calls is random or stateful, and is
    ignored. `tolerance` is relative.
    """
    first = evaluate(0)
    changed = [
        n for n in objectives if n in first and _is_different(first[n], recorded[n], tolerance)
    ]
    second = evaluate(1) if changed else {}
    for name in changed:
        if not _is_different(first[name], second[name], 1e-9):
            return f"{name} was {recorded[name]:.4g}, and is {first[name]:.4g} after loading"
    return None


def _find_attributes(model: Trainable, cls: type) -> dict[str, Any]:
    attributes = getattr(model, "__dict__", {})
    if isinstance(model, torch.nn.Module):
        attributes = attributes | dict(model.named_children())
    return {name: value for name, value in attributes.items() if isinstance(value, cls)}


def _sum_absolute_values(value: Any) -> float:
    if isinstance(value, Mapping):
        return sum(map(_sum_absolute_values, value.values()))
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        return value.detach().abs().sum(dtype=torch.float64).item()
    return 0.0


def _is_different(first: float, second: float, tolerance: float) -> bool:
    both_nan = math.isnan(first) and math.isnan(second)
    return not (both_nan or math.isclose(first, second, rel_tol=tolerance))
