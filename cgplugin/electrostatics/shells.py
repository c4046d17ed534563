"""The shells of quadrature points around a molecule on which point charges are fitted."""

from collections.abc import Iterator

import numpy as np

from cgplugin.electrostatics.engine.exposure import fill_exposures
from cgplugin.multipoles.surface import get_vdw_radii

_SHELL_SCALES = (1.4, 1.7, 2.0)  # times the van der Waals radii
_BLOCK_SIZE = 4_000  # points
_LEBEDEV_ORDER = 11  # 50 points per sphere


def generate_shell_points(
    numbers: np.ndarray, positions: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of points (P, 3) in Å, with their areas (P,) in Å² divided by the shell count.

    The grid is aligned with the principal axes, and is symmetric under their permutation and
    inversion. Unless two axes are degenerate, it is therefore independent of the molecule's
    orientation, its chirality and the order of its atoms.
    """
    from scipy.integrate import lebedev_rule  # a slow import, which only the charge fit needs

    centered = positions - positions.mean(axis=0)
    directions, weights = lebedev_rule(_LEBEDEV_ORDER)
    directions = directions.T @ np.linalg.eigh(centered.T @ centered)[1].T
    radii = np.outer(_SHELL_SCALES, get_vdw_radii(numbers))
    points = (positions[:, None] + radii[..., None, None] * directions).reshape(len(radii), -1, 3)
    areas = np.empty(points.shape[:2])
    for exposures, shell_points, shell_radii in zip(areas, points, radii, strict=True):
        fill_exposures(exposures, shell_points, positions, shell_radii)
    areas *= (radii[..., None] ** 2 * weights).reshape(areas.shape) / len(_SHELL_SCALES)
    points, areas = points[areas > 0], areas[areas > 0]
    for start in range(0, len(points), _BLOCK_SIZE):
        yield points[start : start + _BLOCK_SIZE], areas[start : start + _BLOCK_SIZE]
