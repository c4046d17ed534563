"""The compiled sum over pairs of multipoles."""
