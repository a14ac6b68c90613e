"""Fixtures and helpers that only the tests use. Code shared with the benchmarks is in `harness`."""
