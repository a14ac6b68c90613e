"""Analysis of a sweep's results: its ranking, DataFrames, statistics, figures and report."""
