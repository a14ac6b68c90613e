"""Slow, literal implementations of the bundled methods: test oracles and benchmark baselines."""
