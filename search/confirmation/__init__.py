"""`medsweep confirm`: rerun the best configurations on new seeds and compare them on test data."""
