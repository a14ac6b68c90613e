"""Layers for the CPU, as compiled loops that make few passes over memory."""

import sys

# Numba imports `coverage` if it can, and fails on a user's file or directory of that name.
_coverage = sys.modules.pop("coverage", None)
sys.modules["coverage"] = None  # type: ignore[assignment]
try:
    import numba  # noqa: F401
finally:
    del sys.modules["coverage"]
    if _coverage:
        sys.modules["coverage"] = _coverage
