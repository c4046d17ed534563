"""Points on a molecule's scaled van der Waals surface."""

import numpy as np
from ase.data import vdw_alvarez, vdw_radii
from scipy.spatial import KDTree

from cgplugin.errors import InputError


def get_vdw_radii(numbers: np.ndarray) -> np.ndarray:
    """Return Bondi's van der Waals radii in Å, or Alvarez's for elements that Bondi omits."""
    bondi_radii = vdw_radii[numbers]
    return np.where(np.isnan(bondi_radii), vdw_alvarez.vdw_radii[numbers], bondi_radii)


def generate_sphere_points(count: int) -> np.ndarray:
    """Return unit vectors, shape (count, 3), that are spaced evenly along a Fibonacci spiral."""
    indices = np.arange(count) + 0.5
    heights, angles = 1 - 2 * indices / count, np.pi * (1 + 5**0.5) * indices
    radii = np.sqrt(1 - heights**2)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])


def surface_points(
    numbers: np.ndarray, positions: np.ndarray, scale: float = 2.0, density: float = 1.0
) -> np.ndarray:
    """Return points, shape (P, 3), in Å on the surface at `scale` times the van der Waals radii.

    `positions` (N, 3) are in Å, and `density` is the approximate number of points per Å².
    """
    if not (scale > 0 and density > 0):
        raise InputError(f"scale and density must be > 0, got scale={scale}, density={density}")
    radii = scale * get_vdw_radii(numbers)
    points = np.concatenate(
        [
            center + radius * generate_sphere_points(int(np.ceil(4 * np.pi * radius**2 * density)))
            for center, radius in zip(positions, radii, strict=True)
        ]
    )
    for radius in np.unique(radii):
        distances, _ = KDTree(positions[radii == radius]).query(points, distance_upper_bound=radius)
        points = points[distances > radius - 1e-6]
    return points
