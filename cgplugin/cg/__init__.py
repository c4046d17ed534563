"""Coarse-grained force fields as data: mappings, priors, parameters and the torch model."""
