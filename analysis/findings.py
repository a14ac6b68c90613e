"""Formats a sweep's parameter effects and noise as messages, for the report and the terminal."""

import math

import pandas as pd

from analysis.results import Results


def describe_effects(results: Results) -> list[str]:
    """Return a message for each level of each searched parameter, against its reference level.

    A parameter whose intervals all include 0 gets a single message.
    """
    messages = []
    for name, rows in results.effects().groupby("parameter", sort=False):
        if ((rows["low"] <= 0) & (rows["high"] >= 0)).all():
            interval = format_interval(rows["low"].min(), rows["high"].max())
            messages.append(f"{name} makes no detectable difference ({interval}).")
        else:
            messages += [_describe_level(row) for _, row in rows.iterrows()]
    return messages


def describe_noise(results: Results) -> str | None:
    """Return a message with the standard deviation between replicates, or None if unmeasured."""
    noise = results.noise()
    if noise is None:
        return None
    return f"Runs of one configuration differ by a standard deviation of {noise:.2g}."


def describe_identical_seeds(results: Results) -> str | None:
    """Return a warning if each configuration has the same score for all its seeds on a fold."""
    if results.ranked.empty:
        return None
    scores = results.ranked.groupby(["configuration", "fold"])[results.metric]
    if scores.size().max() < 2 or scores.nunique().max() > 1:
        return None
    return (
        f"Runs with different seeds have identical {results.metric}, so the noise of training is "
        "not measured. If the training code sets a constant seed, use context.seed instead."
    )


def describe_selection_bias(results: Results) -> str | None:
    """Return a warning that the effects may be biased, or None.

    They may be if scores determined which configurations were sampled or completed.
    """
    states = set(results.trials["state"])
    if results.about.sampler not in (None, "grid", "random", "qmc"):
        cause = "the sampler chose each configuration from earlier scores"
    elif excluded_states := [state for state in ("pruned", "diverged") if state in states]:
        cause = f"{' and '.join(excluded_states)} configurations are left out"
    else:
        return None
    return f"These effects are descriptive: {cause}."


def format_gain(gain: float, low: float | None, high: float | None) -> str:
    """Return `gain`, followed by its interval in brackets if it has one."""
    if low is None or high is None or math.isnan(low):
        return f"{gain:+.3g}"
    return f"{_format_signed(gain, high - low)} ({format_interval(low, high)})"


def format_interval(low: float, high: float) -> str:
    return f"{_format_signed(low, high - low)} to {_format_signed(high, high - low)}"


def _describe_level(row: pd.Series) -> str:
    subject = f"{row['parameter']} = {row['level']}"
    gain, low, high = row["gain"], row["low"], row["high"]
    if math.isnan(low):
        return f"{subject} differs by {gain:+.3g} from {row['against']}, on too few runs to judge."
    if low > 0:
        return f"{subject} gains {format_gain(gain, low, high)} over {row['against']}."
    if high < 0:
        loss = format_gain(-gain, -high, -low).replace("+", "")
        return f"{subject} loses {loss} against {row['against']}."
    return (
        f"{subject} does not differ detectably from {row['against']} "
        f"({format_interval(low, high)})."
    )


def _format_signed(value: float, width: float) -> str:
    """Format `value` with its sign, rounded to the second digit of its standard error.

    The standard error is taken to be a quarter of `width`, the width of the 95% interval.
    """
    if not 1e-6 < width < 1e6:
        return f"{value:+.3g}"
    return f"{value:+.{max(0, 1 - math.floor(math.log10(width / 4)))}f}"
