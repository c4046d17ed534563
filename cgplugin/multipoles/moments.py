"""Point multipoles through octupoles, their transformations, and their potential and field."""

from __future__ import annotations

from dataclasses import dataclass
from math import comb

import numpy as np
from numpy.typing import ArrayLike

from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.potential import add_potential
from cgplugin.units import BOHR, COULOMB, NANOMETER

# The prefactor of each order, and the unit of length in Å. Tinker and OpenMM have no octupoles.
CONVENTIONS = {
    "atomic": ((1.0, 1.0, 1.0, 1.0), BOHR),
    "buckingham": ((1.0, 1.0, 1.5, 2.5), 1.0),
    "tinker": ((1.0, 1.0, 1.5), BOHR),
    "openmm": ((1.0, 1.0, 0.5), NANOMETER),
}


@dataclass(frozen=True, eq=False)
class Multipoles:
    """Traceless Cartesian moments about each site, in e·Åⁿ and with no prefactor."""

    positions: np.ndarray  # (N, 3) in Å
    charges: np.ndarray  # (N,)
    dipoles: np.ndarray  # (N, 3)
    quadrupoles: np.ndarray  # (N, 3, 3)
    octupoles: np.ndarray  # (N, 3, 3, 3)

    @property
    def by_order(self) -> tuple[np.ndarray, ...]:
        """The four arrays of moments, indexed by order."""
        return self.charges, self.dipoles, self.quadrupoles, self.octupoles

    @staticmethod
    def from_packed(positions: np.ndarray, rows: np.ndarray) -> Multipoles:
        """Return the multipoles at `positions` (N, 3) whose packed moments are `rows` (N, 20)."""
        return Multipoles(positions, *tensors.unpack_all(rows.astype(float)))

    def packed(self) -> np.ndarray:
        """Return the distinct components of all orders, shape (N, 20), in alphabetical order."""
        return tensors.pack_all(self.by_order)

    def in_convention(self, name: str) -> list[np.ndarray]:
        """Return the moments of each order with the prefactors and unit of `CONVENTIONS[name]`."""
        if name not in CONVENTIONS:
            raise InputError(f"name must be one of {', '.join(CONVENTIONS)}, got {name!r}")
        factors, length_unit = CONVENTIONS[name]
        return [self.by_order[n] * factor / length_unit**n for n, factor in enumerate(factors)]

    def rotated(self, matrix: ArrayLike) -> Multipoles:
        """Return the multipoles after the rotation or reflection r → `matrix @ r`."""
        matrix = np.asarray(matrix, dtype=float)
        if matrix.shape != (3, 3):
            raise InputError(f"matrix must have shape (3, 3), got {matrix.shape}")
        if not np.allclose(matrix @ matrix.T, np.eye(3), atol=1e-5):
            raise InputError(f"matrix must be a rotation or a reflection, got {matrix.tolist()}")
        return Multipoles(*(tensors.rotate(t, matrix) for t in (self.positions, *self.by_order)))

    def molecular_moment(self, order: int, origin: ArrayLike = (0.0, 0.0, 0.0)) -> np.ndarray:
        """Return the exact total moment of `order` (0 to 3) about `origin` (3,) in Å, in e·Åⁿ."""
        total = np.sum(self._translate_raw(origin, order), axis=0, keepdims=True)
        return tensors.detrace(tensors.symmetrize(total))[0]

    def translate_moments(self, origins: ArrayLike, order: int) -> np.ndarray:
        """Return each site's moment of `order` about `origins`, of shape (3,) or (N, 3), in Å."""
        return tensors.detrace(tensors.symmetrize(self._translate_raw(origins, order)))

    def _translate_raw(self, origins: ArrayLike, order: int) -> np.ndarray:
        """Return moments before symmetrizing and detracing, which cost less after a sum."""
        _check_order(order)
        offsets = self.positions - _validate_points(origins, "origin")
        terms = (
            comb(order, n) * tensors.multiply_outer(self.by_order[n], offsets, order - n)
            for n in range(order + 1)
        )
        return np.asarray(sum(terms))

    def potential(self, points: ArrayLike, order: int = 3) -> np.ndarray:
        """Return the potential in volts at `points` (..., 3) in Å, from moments through `order`.

        It equals the molecule's potential only outside the electron cloud.
        """
        return self._compute_potential_and_field(points, order)[..., 0]

    def field(self, points: ArrayLike, order: int = 3) -> np.ndarray:
        """Return the field in V/Å at `points` (..., 3) in Å, from moments through `order`."""
        return self._compute_potential_and_field(points, order)[..., 1:]

    def _compute_potential_and_field(self, points: ArrayLike, order: int) -> np.ndarray:
        _check_order(order)
        points, rows = _validate_points(points, "points"), np.array(self.packed(), float, order="C")
        rows[:, tensors.COLUMNS[order].stop :] = 0
        out, sites = np.zeros((4, points.size // 3)), np.array(self.positions, float, order="C")
        add_potential(out, points.reshape(-1, 3).T.copy(), sites, rows)
        if not np.isfinite(out).all():
            point = points.reshape(-1, 3)[np.isfinite(out).all(axis=0).argmin()].tolist()
            raise InputError(f"points has {point} on an atom, where the potential is infinite")
        return COULOMB * out.T.reshape(*points.shape[:-1], 4)


def _check_order(order: int) -> None:
    if order not in range(4):
        raise InputError(f"order must be 0 (charges) to 3 (octupoles), got {order}")


def _validate_points(points: ArrayLike, parameter_name: str) -> np.ndarray:
    array = np.array(points, dtype=float, order="C")
    if array.shape[-1:] != (3,):
        raise InputError(f"{parameter_name} must have shape (..., 3), got {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{parameter_name} must be finite, got {array[~np.isfinite(array)][0]}")
    return array
