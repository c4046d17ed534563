"""Atomic multipoles: their algebra, the networks that predict them, and DFT labels."""
