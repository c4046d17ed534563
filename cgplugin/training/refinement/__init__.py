"""Relative-entropy refinement of a trained force field."""
