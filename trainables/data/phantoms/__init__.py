"""Synthetic scans, for trying medsweep without data and for the tests."""
