"""The additive model of a sweep: a term for each non-reference level of each parameter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

_MAX_LEVELS = 12  # a numeric parameter with more distinct values is treated as a range


@dataclass(frozen=True)
class Term:
    parameter: str
    level: str
    against: str  # the reference level


@dataclass(frozen=True, eq=False)
class Design:
    terms: list[Term]
    rows: np.ndarray  # the positions of the configurations that are used
    matrix: np.ndarray  # (rows, 1 + terms); the first column is the intercept
    is_full_grid: bool  # whether each combination of levels occurs exactly once


def make_design(table: pd.DataFrame, searched: Sequence[str], ranges: Collection[str]) -> Design:
    """Build the design matrix of the configurations, which `table` lists by their first trials.

    Each parameter in `ranges` is binned into thirds, since halves would hide an optimum in the
    middle. The reference level is the baseline's, or else the first.
    """
    names = ["variant", *searched]
    levels = pd.DataFrame({name: _assign_levels(table[name], name in ranges) for name in names})
    baseline = table["baseline"].to_numpy(bool)
    references = levels[baseline].to_dict("records") or [{}]
    used = np.ones(len(table), bool)
    # If two or more levels occur only in the baseline, their effects are confounded: exclude it.
    peers = levels[~baseline & (levels["variant"] == references[0].get("variant"))]
    if len(peers) and _count_unique_levels(references[0], peers) > 1:
        used = ~baseline
    levels = levels[used]

    terms, columns, cell_count = [], [np.ones(len(levels))], 1
    for name in names:
        parameter_levels = levels[name]
        varied = _list_varied_levels(levels, name)
        if len(varied) < 2:
            continue
        cell_count *= len(varied)
        against = references[0].get(name) if references[0].get(name) in varied else varied[0]
        for level in (level for level in varied if level != against):
            terms.append(Term(name, level, str(against)))
            # A value that a variant fixes, or an inactive one, is coded as the mean of the levels.
            columns.append(
                np.where(parameter_levels.isin(varied), parameter_levels == level, 1 / len(varied))
            )
    is_full_grid = cell_count == len(levels) and not levels.duplicated().any()
    return Design(terms, np.flatnonzero(used), np.column_stack(columns), is_full_grid)


def _count_unique_levels(baseline: dict[str, Any], peers: pd.DataFrame) -> int:
    """Count the baseline's levels that none of its peers has."""
    return sum(pd.notna(level) and level not in set(peers[n]) for n, level in baseline.items())


def _list_varied_levels(levels: pd.DataFrame, name: str) -> list[str]:
    """Return a parameter's levels in the variants that search it, in order."""
    parameter_levels = levels[name]
    if name != "variant":
        parameter_levels = parameter_levels[
            parameter_levels.groupby(levels["variant"], observed=True).transform("nunique") > 1
        ]
    present = set(parameter_levels.dropna())
    return [level for level in parameter_levels.cat.categories if level in present]


def _assign_levels(values: pd.Series, is_range: bool) -> pd.Categorical:
    """Return each configuration's level as text, with thirds in rising order."""
    if values.isna().any():  # where a parameter is inactive, it has no level
        active = values.dropna()
        return pd.Series(_assign_levels(active, is_range), active.index).reindex(values.index).array
    numeric = pd.api.types.is_numeric_dtype(values)
    if numeric and values.nunique() > (3 if is_range else _MAX_LEVELS):
        thirds = (values.rank() - 0.5) * 3 // len(values)
        spans = values.groupby(thirds).agg(["min", "max"]).iterrows()
        names = {third: _format_range(low, high) for third, (low, high) in spans}
        return pd.Categorical(thirds.map(names), list(dict.fromkeys(names.values())))
    texts = [_format_value(value) for value in values]
    if len(set(texts)) < len(set(map(repr, values))):  # such as 1 and 1.0, or 1 and "1"
        texts = [repr(value) for value in values]
    return pd.Categorical(texts, list(dict.fromkeys(texts)))


def _format_range(low: float, high: float) -> str:
    return _format_value(low) if low == high else f"{_format_value(low)} to {_format_value(high)}"


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
