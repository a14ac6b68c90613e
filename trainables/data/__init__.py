"""Scans on disk to arrays of slices, split by patient."""
