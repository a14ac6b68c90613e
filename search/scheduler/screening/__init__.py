"""The `auto` sampler: screens many configurations at low fidelity and promotes the best."""
