"""PyTorch building blocks that the bundled methods share."""
