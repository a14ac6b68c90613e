"""The copy of a sweep that is kept in MLflow."""
