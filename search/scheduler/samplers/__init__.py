"""Samplers, which choose the configurations to try."""
