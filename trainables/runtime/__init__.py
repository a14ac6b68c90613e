"""Running one trial: loading its class, its device, its epochs and its checkpoints."""
