"""SchNet, which MoINN and the coarse-grained force field both use."""
