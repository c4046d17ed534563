"""The prior: tabulated energies of distances, angles and dihedrals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cgplugin.cg.term_keys import TermKey
from cgplugin.numerics.splines import Function, tabulate_with_harmonic_extrapolation

INTERVAL_COUNT = 64
# A dihedral is undefined across a straight angle. Where the sin² of either of its angles is below
# this threshold, its energy is scaled by x (2 − x), with x = sin² / threshold, to bound the forces.
SWITCH_SIN2_THRESHOLD = 0.15
# A cubic spline: its coefficients (INTERVAL_COUNT, 4) in eV, and the range of its coordinate.
Table = tuple[np.ndarray, tuple[float, float]]


def tabulate_periodic(energy: Function) -> Table:
    """Tabulate a dihedral's energy. All such tables share a grid, so coefficients can be added."""
    return tabulate_with_harmonic_extrapolation(energy, -np.pi, np.pi, INTERVAL_COUNT, (0, 0))


@dataclass(frozen=True)
class Terms:
    """Energy terms of 2 beads (a distance in Å), 3 (an angle's cosine) or 4 (a dihedral in rad)."""

    beads: np.ndarray  # (terms, 2 to 4)
    table_indices: np.ndarray  # (terms,)
    coefficients: np.ndarray  # (tables, INTERVAL_COUNT, 4), eV
    ranges: np.ndarray  # (tables, 2)
    keys: tuple[TermKey, ...] = ()  # one per table; without them, the terms cannot be transferred

    @classmethod
    def from_tables(
        cls,
        beads: np.ndarray,
        tables: Sequence[Table],
        table_indices: np.ndarray | None = None,
        keys: tuple[TermKey, ...] = (),
    ) -> Terms:
        """Return terms that use `tables`. Without `table_indices`, term i uses table i."""
        return cls(
            beads,
            np.arange(len(beads)) if table_indices is None else table_indices,
            np.reshape([table[0] for table in tables], (-1, INTERVAL_COUNT, 4)),
            np.reshape([table[1] for table in tables], (-1, 2)),
            keys,
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], keys: tuple[TermKey, ...] = ()) -> Terms:
        """Return the terms that `to_arrays` stored."""
        return cls(
            arrays["beads"], arrays["tables"], arrays["coefficients"], arrays["ranges"], keys
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under the names of the file format."""
        return {
            "beads": self.beads,
            "tables": self.table_indices,
            "coefficients": self.coefficients,
            "ranges": self.ranges,
        }

    def __len__(self) -> int:
        return len(self.beads)

    def scale_energies(self, factors: float | np.ndarray) -> Terms:
        """Return these terms with their energies times `factors`, a scalar or one per table."""
        coefficients = self.coefficients * np.reshape(factors, (-1, 1, 1))
        return replace(self, coefficients=coefficients)

    def compute_energies(self, coordinates: np.ndarray) -> np.ndarray:
        """Return each term's tabulated energy in eV at its entry of `coordinates` (terms,)."""
        low, high = self.ranges[self.table_indices].T
        grid_coordinates = (coordinates - low) / (high - low) * INTERVAL_COUNT
        intervals = grid_coordinates.astype(int).clip(0, INTERVAL_COUNT - 1)
        polynomials = self.coefficients[self.table_indices, intervals].T[::-1]
        return np.polyval(polynomials, grid_coordinates - intervals)

    @property
    def cutoffs(self) -> np.ndarray:
        """The distance in Å beyond which each non-bonded table is zero, shape (tables,)."""
        ends = (self.coefficients.any(axis=2) * np.arange(1, INTERVAL_COUNT + 1)).max(axis=1)
        return self.ranges[:, 0] + np.diff(self.ranges)[:, 0] * ends / INTERVAL_COUNT


# Terms by role. A fitted prior has "bonds", "angles", "impropers", "stiff_dihedrals" and
# "torsions", and that of a folded chain has "contacts" too. That of a complex has
# "distance_restraints" between its molecules, and "interface_contacts" if one of them is folded.
Prior = dict[str, Terms]
