"""Benchmarks of racing and of confidence intervals, on simulated or recorded scores."""
