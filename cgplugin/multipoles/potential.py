"""The compiled sum of the electrostatic potential and field of point multipoles."""

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from cgplugin.jit.compiler import entry_point, inlined
from cgplugin.multipoles.tensors import WIDTH

_BLOCK_SIZE = 512  # points, few enough to stay in the processor's cache


@inlined
def _evaluate_quadratic(m: tuple, columns: tuple, x: float, y: float, z: float) -> float:
    """Return r·T·r for the symmetric T whose xx xy xz yy yz zz are these `columns` of `m`."""
    xx, xy, xz, yy, yz, zz = columns
    return x * (m[xx] * x + 2 * (m[xy] * y + m[xz] * z)) + (
        y * (m[yy] * y + 2 * m[yz] * z) + m[zz] * z * z
    )


@inlined
def _evaluate_site(m: tuple, x: float, y: float, z: float) -> tuple[float, float, float, float]:
    """Return the potential and the field of the packed moments `m` at the offset (x, y, z)."""
    inverse_square = 1 / (x * x + y * y + z * z)
    r1 = np.sqrt(inverse_square)  # rn is the distance to the power -n
    r3, r5, r7 = r1 * inverse_square, r1 * inverse_square**2, r1 * inverse_square**3
    # The vectors q and o are the contractions Q·r and O:rr of the quadrupole and the octupole.
    qx = m[4] * x + m[5] * y + m[6] * z
    qy = m[5] * x + m[7] * y + m[8] * z
    qz = m[6] * x + m[8] * y + m[9] * z
    ox = _evaluate_quadratic(m, (10, 11, 12, 13, 14, 15), x, y, z)
    oy = _evaluate_quadratic(m, (11, 13, 14, 16, 17, 18), x, y, z)
    oz = _evaluate_quadratic(m, (12, 14, 15, 17, 18, 19), x, y, z)
    v0 = m[0] * r1
    v1 = (m[1] * x + m[2] * y + m[3] * z) * r3
    v2 = 1.5 * (qx * x + qy * y + qz * z) * r5
    v3 = 2.5 * (ox * x + oy * y + oz * z) * r7
    radial = (v0 + 3 * v1 + 5 * v2 + 7 * v3) * inverse_square
    return (
        v0 + v1 + v2 + v3,
        radial * x - m[1] * r3 - 3 * qx * r5 - 7.5 * ox * r7,
        radial * y - m[2] * r3 - 3 * qy * r5 - 7.5 * oy * r7,
        radial * z - m[3] * r3 - 3 * qz * r5 - 7.5 * oz * r7,
    )


@entry_point
def add_potential(out: np.ndarray, points: np.ndarray, sites: np.ndarray, rows: np.ndarray) -> None:
    """Add the potential and the field at `points` (3, P) to `out` (4, P), in units of e and Å.

    `rows` (N, 20) holds the packed traceless moments of `sites` (N, 3).
    """
    point_count = points.shape[1]
    for start in range(0, point_count, _BLOCK_SIZE):
        for site in range(len(sites)):
            # Tuples stay in registers, which lets the compiler vectorize the loop over points.
            m, (x, y, z) = to_fixed_tuple(rows[site], WIDTH), to_fixed_tuple(sites[site], 3)
            for offset in range(min(_BLOCK_SIZE, point_count - start)):
                p = np.uintp(start + offset)
                values = _evaluate_site(m, points[0, p] - x, points[1, p] - y, points[2, p] - z)
                for row in range(4):
                    out[row, p] += values[row]
