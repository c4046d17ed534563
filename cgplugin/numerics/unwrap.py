"""Unwrapping of molecules that are split across periodic boundaries."""

from collections.abc import Iterable

import numpy as np

from cgplugin.jit.compiler import entry_point
from cgplugin.numerics.cells import invert_cell
from cgplugin.numerics.graphs import Bond, iterate_spanning_trees
from cgplugin.numerics.vector3 import apply_minimum_image, compute_displacement, load_lattice


def pack_cell(cell: np.ndarray | None) -> np.ndarray:
    """Return (..., 6, 3): the lattice vectors, then the inverse's columns. None gives zeros."""
    if cell is None:
        return np.zeros((6, 3))
    cell = np.asarray(cell, float)
    return np.ascontiguousarray(np.concatenate([cell, invert_cell(cell).mT], -2))


def build_spanning_forest(particle_count: int, bonds: Iterable[Bond]) -> np.ndarray:
    """Return bonds (parent, child) that lead from each molecule's first particle to all others."""
    edges = [edge for tree in iterate_spanning_trees(particle_count, bonds) for edge in tree[1:]]
    return np.array(edges, np.int32).reshape(-1, 2)


def unwrap_molecules(
    positions: np.ndarray, cell: np.ndarray | None, bonds: Iterable[Bond]
) -> np.ndarray:
    """Return a copy of `positions` (N, 3) in which no molecule is split across the boundaries."""
    frames = np.array([positions], float)
    if cell is not None:
        unwrap_in_place(frames, pack_cell(cell[None]), build_spanning_forest(len(positions), bonds))
    return frames[0]


@entry_point
def unwrap_in_place(frames: np.ndarray, packed_cells: np.ndarray, forest: np.ndarray) -> None:
    """Unwrap `frames` (T, N, 3) in their `packed_cells` (T, 6, 3), along a spanning `forest`."""
    for frame in range(len(frames)):
        positions, lattice = frames[frame], load_lattice(packed_cells[frame])
        for edge in forest:
            x, y, z = compute_displacement(positions, edge[0], edge[1])
            bond = np.float64(x), np.float64(y), np.float64(z)
            image = apply_minimum_image(bond, lattice)
            for axis in range(3):
                positions[edge[1], axis] += image[axis] - bond[axis]
