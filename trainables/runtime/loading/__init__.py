"""Finding a trainable's source files, and importing them in the driver or on a worker."""
