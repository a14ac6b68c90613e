"""What to search: the space model, its loader and the bundled spaces."""
