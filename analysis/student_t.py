"""Student's t quantile for a 95% interval, without SciPy, whose import would slow `status`."""

import math
from functools import cache


@cache
def compute_critical_value(degrees_of_freedom: int) -> float:
    """Return the t for which 95% of the distribution lies between -t and t."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):  # bisection, down to the precision of a float
        angle = (low + high) / 2
        if _compute_central_probability(angle, degrees_of_freedom) < 0.95:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def _compute_central_probability(angle: float, degrees_of_freedom: int) -> float:
    """Return P(|T| < t) for t = sqrt(degrees_of_freedom) * tan(angle).

    The finite series is exact for integer `degrees_of_freedom` (Abramowitz and Stegun, section
    26.7).
    """
    odd = degrees_of_freedom % 2
    series, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, degrees_of_freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    if odd:
        return 2 / math.pi * (angle + math.sin(angle) * series)
    return math.sin(angle) * series
