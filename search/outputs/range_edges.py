"""Detects a best value at the edge of its range, beyond which a better one may exist."""

from search.scheduler.screening.unit_cube import compute_range_position
from search.sweep.manifest import Manifest
from search.sweep.trial import Configuration, format_value
from spaces.parameters import Range

_EDGE_FRACTION = 0.05  # of a range, on its scale (linear or log)


def describe_range_edges(manifest: Manifest, best: Configuration) -> list[str]:
    """Return a message for each parameter of `best` that is at an edge of its range.

    If every value is inside its range and none is at an edge, one message states that.
    """
    ranges = {n: v for n, v in manifest.space.searched.items() if isinstance(v, Range)}
    positions = {
        name: _compute_position(best.params.get(name), value_range)
        for name, value_range in ranges.items()
    }
    messages = []
    for name, position in positions.items():
        if position is not None and min(position, 1 - position) <= _EDGE_FRACTION:
            value_range, end = ranges[name], "low" if position < 0.5 else "high"
            messages.append(
                f"The best {name}, {format_value(best.params[name])}, is at the {end} end of "
                "its range, "
                f"{value_range.low:g} to {value_range.high:g}. A wider range may hold a better one."
            )
    if messages or not positions or None in positions.values():
        return messages
    return ["No best value is at the edge of its range."]


def _compute_position(value: object, value_range: Range) -> float | None:
    """Return the position of `value` in `value_range`, from 0 to 1.

    Returns None if `value` is outside the range, as a baseline's may be.
    """
    if not isinstance(value, int | float) or not value_range.low <= value <= value_range.high:
        return None
    return float(compute_range_position(value, value_range))
