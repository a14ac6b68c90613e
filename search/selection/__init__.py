"""Ranking a sweep's trials, and selecting the configuration to recommend."""
