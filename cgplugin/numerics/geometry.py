"""Internal coordinates (..., terms) of positions (..., N, 3), for one row of indices per term."""

from itertools import pairwise

import numpy as np


def _compute_bond_vectors(positions: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    points = [positions[..., column, :].astype(float) for column in np.asarray(indices).T]
    return [end - start for start, end in pairwise(points)]


def compute_distances(positions: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the distance of each pair, in the unit of `positions`."""
    return np.linalg.norm(_compute_bond_vectors(positions, pairs)[0], axis=-1)


def compute_angle_cosines(positions: np.ndarray, triples: np.ndarray) -> np.ndarray:
    """Return the cosine of the angle at the middle particle of each triple."""
    first, second = _compute_bond_vectors(positions, triples)
    lengths = np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
    return np.clip(-np.vecdot(first, second) / lengths, -1, 1)


def compute_dihedrals(positions: np.ndarray, quadruples: np.ndarray) -> np.ndarray:
    """Return signed dihedral angles in radians, by the IUPAC convention."""
    first, axis, last = _compute_bond_vectors(positions, quadruples)
    first_normal, last_normal = np.cross(first, axis), np.cross(axis, last)
    sine = np.linalg.norm(axis, axis=-1) * np.vecdot(first, last_normal)
    return np.arctan2(sine, np.vecdot(first_normal, last_normal))


def compute_internal_coordinates(positions: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return distances, angle cosines or dihedrals, for `indices` with 2, 3 or 4 columns."""
    functions = {2: compute_distances, 3: compute_angle_cosines, 4: compute_dihedrals}
    return functions[indices.shape[1]](positions, indices)
