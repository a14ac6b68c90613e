"""Runs a training function through the same runner as a trainable class."""
