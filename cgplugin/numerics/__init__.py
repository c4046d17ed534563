"""Numerical building blocks: cells, geometry, graphs, neighbor search, splines and statistics."""
