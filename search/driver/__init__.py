"""Runs one launch: validates the input, merges it with the stored sweep, and trains."""
