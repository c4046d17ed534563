"""Periodic cells (3, 3) in Å, with one lattice vector per row. A zero row is not periodic."""

import numpy as np

from cgplugin.errors import InputError


def invert_cell(cell: np.ndarray) -> np.ndarray:
    """Return the matrices (..., 3, 3) that map row vectors to fractional coordinates."""
    try:
        return np.linalg.inv(cell)
    except np.linalg.LinAlgError:
        return np.linalg.pinv(cell)


def compute_widths(cell: np.ndarray) -> np.ndarray:
    """Return the distances (..., 3) between opposite faces, or 1e300 in non-periodic directions."""
    return 1 / np.linalg.norm(invert_cell(cell), axis=-2).clip(1e-300)


def compute_volume(cell: np.ndarray) -> np.ndarray:
    """Return the volume in Å³ of each cell (..., 3, 3)."""
    return np.abs(np.linalg.det(cell))


def apply_minimum_image(vectors: np.ndarray, cell: np.ndarray | None) -> np.ndarray:
    """Return the minimum images. They are exact if shorter than half of the smallest cell width."""
    return vectors if cell is None else vectors - np.rint(vectors @ invert_cell(cell)) @ cell


def check_cutoff(cell: np.ndarray, cutoff: float, advice: str = "use a larger box") -> None:
    """Raise `InputError`, ending in `advice`, unless every width is at least twice `cutoff`."""
    if not np.isfinite(cell).all():
        raise InputError(f"the cell must be finite, got {np.asarray(cell).tolist()}")
    if (width := compute_widths(cell).min()) < 2 * cutoff:
        raise InputError(
            f"the box is {width:.2f} Å wide and cannot hold the cutoff of {cutoff:.3g} Å, which "
            f"needs {2 * cutoff:.2f} Å; {advice}"
        )


def to_lower_triangular(cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the same lattice in the form that OpenMM and DCD files need, and its rotation.

    That form is lower triangular with minimal shear. Positions become `positions @ rotation`.
    """
    rotation, upper = np.linalg.qr(cell.T * np.sign(np.linalg.det(cell)))
    signs = np.sign(upper.diagonal())
    lower = upper.T * signs
    for row, axis in ((2, 1), (2, 0), (1, 0)):
        lower[row] -= np.rint(lower[row, axis] / lower[axis, axis]) * lower[axis]
    return lower, rotation * signs


def reduce_cell(cell: np.ndarray) -> np.ndarray:
    """Return a cell of the same lattice in which no vector can be shortened by adding another.

    A sheared cell is narrower. ASE's `minkowski_reduce` is too slow for a new cell at every step.
    """
    cell = np.array(cell, float)
    while True:
        products = cell @ cell.T
        shears = products / products.diagonal().clip(1e-300) - np.eye(3)
        shears *= cell.any(axis=1)
        row, column = np.unravel_index(np.abs(shears).argmax(), (3, 3))
        if not abs(shears[row, column]) > 0.501:
            return cell
        cell[row] -= np.rint(shears[row, column]) * cell[column]


def build_cell(parameters: np.ndarray) -> np.ndarray:
    """Return the lower triangular cell with three lengths in Å and three angles in degrees.

    ASE's `cellpar_to_cell` is too slow for a call at every frame of a trajectory.
    """
    alpha, beta, gamma = np.cos(np.radians(parameters[3:6], dtype=float)).round(12)
    try:
        directions = np.linalg.cholesky([[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]])
    except np.linalg.LinAlgError as error:
        raise InputError(
            f"cell angles must span a volume, got {np.asarray(parameters[3:6]).tolist()} degrees"
        ) from error
    return directions * np.asarray(parameters[:3], float)[:, None]
