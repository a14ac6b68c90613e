"""Intervals for the difference between two configurations, over patients and seeds."""

from analysis.statistics.comparison import FEW_PATIENTS, Difference, compare_scores
from analysis.statistics.jackknife import Scored, compute_jackknife, pool_folds

__all__ = [
    "FEW_PATIENTS",
    "Difference",
    "Scored",
    "compare_scores",
    "compute_jackknife",
    "pool_folds",
]
