"""Code that tests and benchmarks share: launchers, toy models, simulations and a fake CUDA."""
