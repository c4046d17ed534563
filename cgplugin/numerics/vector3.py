"""Cartesian vectors for kernels, represented as tuples so that they stay in registers."""

import numpy as np

from cgplugin.jit.compiler import inlined

Vector3 = tuple[float, float, float]
Lattice = tuple[Vector3, Vector3, Vector3, Vector3, Vector3, Vector3]


@inlined
def compute_displacement(positions: np.ndarray, i: int, j: int) -> Vector3:
    """Return the vector from row i to row j."""
    start, end = positions[np.uintp(i)], positions[np.uintp(j)]  # unsigned skips a sign test
    return end[0] - start[0], end[1] - start[1], end[2] - start[2]


@inlined
def dot(a: Vector3, b: Vector3) -> float:
    """Return a · b."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def cross(a: Vector3, b: Vector3) -> Vector3:
    """Return a × b."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def combine_vectors(p: float, a: Vector3, q: float, b: Vector3) -> Vector3:
    """Return the linear combination p a + q b."""
    return p * a[0] + q * b[0], p * a[1] + q * b[1], p * a[2] + q * b[2]


@inlined
def accumulate_force(forces: np.ndarray, i: int, j: int, vector: Vector3, scale: float) -> None:
    """Add the forces on rows i and j of an energy with ∂E/∂(r_j − r_i) = `scale` × `vector`."""
    start, end = forces[np.uintp(i)], forces[np.uintp(j)]
    for axis in range(3):
        start[axis] += scale * vector[axis]
        end[axis] -= scale * vector[axis]


@inlined
def load_lattice(packed_cell: np.ndarray) -> Lattice:
    """Return the six rows of an array from `unwrap.pack_cell`."""
    a, b, c = load_row(packed_cell, 0), load_row(packed_cell, 1), load_row(packed_cell, 2)
    return a, b, c, load_row(packed_cell, 3), load_row(packed_cell, 4), load_row(packed_cell, 5)


@inlined
def load_row(matrix: np.ndarray, row: int) -> Vector3:
    """Return one row of `matrix` (N, 3)."""
    return matrix[row, 0], matrix[row, 1], matrix[row, 2]


@inlined
def apply_minimum_image(vector: Vector3, lattice: Lattice) -> Vector3:
    """Return the minimum image of `vector`. A lattice of zeros leaves it unchanged."""
    a, b = np.rint(dot(vector, lattice[3])), np.rint(dot(vector, lattice[4]))
    vector = combine_vectors(1.0, vector, -np.rint(dot(vector, lattice[5])), lattice[2])
    return combine_vectors(1.0, vector, -1.0, combine_vectors(a, lattice[0], b, lattice[1]))


@inlined
def add_outer_product(total: np.ndarray, a: Vector3, b: Vector3, scale: float) -> None:
    """Add `scale` × a ⊗ b to `total` (3, 3)."""
    for row in range(3):
        for column in range(3):
            total[row, column] += scale * a[row] * b[column]
