"""Molecular dynamics: all-atom reference runs, and the coarse-grained Langevin driver."""
