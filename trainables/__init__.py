"""What to train: the contract, the runner, data readers and the bundled methods."""
