"""A model's sites and routes on a machine, and whether it will start and fit there."""
