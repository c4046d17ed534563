"""The minimal basis iterative stockholder (MBIS) partition of Verstraelen et al. (JCTC, 2016)."""

import numpy as np
from pyscf.lib.diis import DIIS

from cgplugin.errors import UnstableError
from cgplugin.multipoles import tensors

_NOBLE_GAS_NUMBERS = np.array([2, 10, 18, 36, 54, 86, 118])


def partition_density(
    numbers: np.ndarray, nuclei: np.ndarray, points: np.ndarray, electrons: np.ndarray
) -> list[np.ndarray]:
    """Return the traceless atomic moments of orders 0 to 3, in atomic units.

    `nuclei` (N, 3) and the grid `points` (P, 3) are in bohr. `electrons` (P,) is the density times
    the quadrature weights.
    """
    is_occupied = np.abs(electrons) > 1e-13
    points, electrons = points[is_occupied], electrons[is_occupied]
    shell_atoms, parameters = _guess_shells(numbers)
    distances = np.array([np.linalg.norm(points - r, axis=1) for r in nuclei])[shell_atoms]

    diis = DIIS(incore=True)
    diis.space, diis.verbose = 12, 0
    for iteration in range(500):
        populations, widths = np.exp(parameters)
        shells = np.exp(distances * (-1 / widths)[:, None])
        amplitudes = populations / widths**3
        ratios = electrons / (amplitudes @ shells + 1e-300)
        populations = amplitudes * (shells @ ratios)
        widths = amplitudes * ((shells * distances) @ ratios) / (3 * populations)
        updated = np.log([populations, widths])
        if np.abs(updated - parameters).max() < 1e-6:
            break
        parameters = updated if iteration < 4 else diis.update(updated, updated - parameters)
    else:
        raise UnstableError("the MBIS partition did not converge; check the geometry and charge")

    moments = [np.empty((len(numbers),) + (3,) * order) for order in range(4)]
    for atom, nucleus in enumerate(nuclei):
        charges = -ratios * (amplitudes[shell_atoms == atom] @ shells[shell_atoms == atom])
        offsets = points - nucleus
        dipoles = tensors.multiply_outer(charges, offsets)
        moments[0][atom] = numbers[atom] + charges.sum()
        moments[1][atom] = charges @ offsets
        moments[2][atom] = dipoles.T @ offsets
        moments[3][atom] = [(dipoles * axis[:, None]).T @ offsets for axis in offsets.T]
    return [tensors.detrace(moment) for moment in moments]


def _guess_shells(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one Slater function per shell of each neutral atom.

    The results are the atom indices (S,) and the logarithms (2, S) of the populations and widths.
    """
    populations = [np.diff([0, *_NOBLE_GAS_NUMBERS[z > _NOBLE_GAS_NUMBERS], z]) for z in numbers]
    counts = [len(shells) for shells in populations]
    widths = [np.geomspace(0.5 / z, 0.5, count) for z, count in zip(numbers, counts, strict=True)]
    parameters = np.log([np.concatenate(populations), np.concatenate(widths)])
    return np.repeat(np.arange(len(numbers)), counts), parameters
