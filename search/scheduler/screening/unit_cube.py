"""Maps the searched parameters to coordinates from 0 to 1, the input of the score model."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from optuna.distributions import FloatDistribution, IntDistribution

from search.scheduler.search_space import Choices, Interval, SearchSpace
from spaces.parameters import Range

type _Span = Range | FloatDistribution | IntDistribution

_MAX_OVERSHOOT = 0.5  # distance outside a range, for a baseline or a trial of a warm start


def compute_range_position(values: Any, span: _Span) -> Any:
    """Return the position of `values` (a number or an array) in `span`: 0 at low, 1 at high.

    The scale is logarithmic if `span.log`. The result is not clipped.
    """
    low, high = _apply_scale(span.low, span), _apply_scale(span.high, span)
    # Optuna sets high to low if the step is longer than the range.
    return (_apply_scale(values, span) - low) / (high - low or 1)


def _apply_scale(values: Any, span: _Span) -> Any:
    return np.log(values) if span.log else values


class UnitCube:
    """The search space, with one axis from 0 to 1 for each searched parameter.

    `coordinates` has shape (parameters,) for one configuration, and (count, parameters) for
    several.
    """

    def __init__(self, search_space: SearchSpace) -> None:
        self._axes = {
            name: _RangeAxis(dimension)
            if isinstance(dimension, Interval)
            else _ChoiceAxis(dimension)
            for name, dimension in search_space.dimensions.items()
        }
        self._search_space = search_space
        self.ordered = np.array([axis.ordered for axis in self._axes.values()], bool)

    def __len__(self) -> int:
        return len(self._axes)

    @cached_property
    def feature_count(self) -> int:
        return self.compute_features(np.empty((0, len(self)))).shape[1]

    def encode(self, params: Mapping[str, Any]) -> np.ndarray:
        """Return the coordinates of `params`. A missing (inactive) parameter gets a constant."""
        return np.array(
            [axis.encode(params.get(name, np.nan)) for name, axis in self._axes.items()]
        )

    def decode(self, coordinates: np.ndarray) -> dict[str, Any]:
        """Return the values at `coordinates` inside the cube, in Optuna's encoding."""
        return {
            name: axis.decode(u)
            for (name, axis), u in zip(self._axes.items(), coordinates, strict=True)
        }

    def round_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        """Round each row of `coordinates` to the nearest that a configuration can have."""
        columns = zip(self._axes.values(), np.clip(coordinates, 0, 1).T, strict=True)
        coordinates = np.column_stack([axis.round_coordinates(column) for axis, column in columns])
        for row in coordinates if self._search_space.conditions.rules else ():
            active = self._search_space.list_active(self.decode(row))
            inactive = [name not in active for name in self._axes]
            row[inactive] = self.encode({})[inactive]
        return coordinates

    def compute_features(self, coordinates: np.ndarray) -> np.ndarray:
        """Return `coordinates` with the unordered choices one-hot encoded."""
        columns = zip(self._axes.values(), coordinates.T, strict=True)
        return np.column_stack([axis.compute_features(column) for axis, column in columns])


class _RangeAxis:
    ordered = True

    def __init__(self, interval: Interval) -> None:
        self._range = interval.distribution

    def encode(self, value: Any) -> float:
        if not isinstance(value, int | float) or np.isnan(value):
            return 0.5
        if self._range.log and value <= 0:
            return -_MAX_OVERSHOOT
        position = compute_range_position(value, self._range)
        return float(np.clip(position, -_MAX_OVERSHOOT, 1 + _MAX_OVERSHOOT))

    def decode(self, coordinate: float) -> Any:
        return type(self._range.low)(self._compute_values(coordinate))

    def round_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        if not self._range.step:
            return coordinates
        return compute_range_position(self._compute_values(coordinates), self._range)

    def compute_features(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates

    def _compute_values(self, coordinates: Any) -> Any:
        """Invert `compute_range_position`, then round to the step and clip to the range."""
        low, high, step = self._range.low, self._range.high, self._range.step
        scaled_low, scaled_high = _apply_scale(low, self._range), _apply_scale(high, self._range)
        scaled = scaled_low + coordinates * (scaled_high - scaled_low)
        values = np.exp(scaled) if self._range.log else scaled
        if step:
            values = low + step * np.round((values - low) / step)
        return np.clip(values, low, high)


class _ChoiceAxis:
    """An axis on which each choice has an equal interval. Numeric choices are sorted."""

    def __init__(self, choices: Choices) -> None:
        is_numeric = all(type(value) in (int, float) for value in choices.values)
        self.ordered = is_numeric and len(set(choices.values)) == len(choices.values)
        self._choices = choices
        self._values = sorted(choices.values) if self.ordered else list(choices.values)
        self._centres = (np.arange(len(self._values)) + 0.5) / len(self._values)

    def encode(self, value: Any) -> float:
        if self.ordered and isinstance(value, int | float) and not np.isnan(value):
            return float(np.interp(value, self._values, self._centres))
        texts = [json.dumps(self._choices.encode(choice)) for choice in self._values]
        text = json.dumps(self._choices.encode(value))
        if text in texts:
            return float(self._centres[texts.index(text)])
        return 0.5 if self.ordered else -1.0  # it is none of the choices

    def decode(self, coordinate: float) -> Any:
        return self._choices.encode(self._values[self._compute_indices(coordinate)])

    def round_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        return self._centres[self._compute_indices(coordinates)]

    def compute_features(self, coordinates: np.ndarray) -> np.ndarray:
        if self.ordered:
            return coordinates
        return np.isclose(coordinates[:, None], self._centres) / np.sqrt(2)  # any two are 1 apart

    def _compute_indices(self, coordinates: Any) -> Any:
        return np.clip(np.int64(coordinates * len(self._values)), 0, len(self._values) - 1)
