"""Matplotlib figures of a sweep. Each returns None where the sweep has nothing to show."""
