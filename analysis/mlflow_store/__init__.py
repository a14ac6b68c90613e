"""The layout of an MLflow store, shared by its writer and readers. Nothing here imports MLflow."""
