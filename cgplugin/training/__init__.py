"""Training of MoINN and of coarse-grained force fields."""
