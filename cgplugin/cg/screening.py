"""The Debye–Hückel interaction of bead charges in a solvent with salt."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cgplugin.cg.mapping import Mapping
from cgplugin.errors import InputError
from cgplugin.units import COULOMB, MOLAR, compute_thermal_energy


@dataclass(frozen=True, eq=False)
class ScreenedCoulomb:
    """The energy k qᵢ qⱼ exp(−κ r) / (ε r) of beads three or more bonds apart, with no cutoff."""

    charges: np.ndarray  # (beads,), e
    permittivity: float  # ε, relative
    ionic_strength: float  # mol/L

    def compute_inverse_debye_length(self, temperature: float) -> float:
        """Return κ in 1/Å at `temperature` in K."""
        bjerrum_length = COULOMB / (self.permittivity * compute_thermal_energy(temperature))
        return float(np.sqrt(8 * np.pi * bjerrum_length * self.ionic_strength * MOLAR))

    def build_pairs(self, mapping: Mapping) -> tuple[np.ndarray, np.ndarray]:
        """Return the interacting beads (pairs, 2), and k qᵢ qⱼ / ε in eV·Å for each pair."""
        if self.charges.shape != (len(mapping),):
            raise InputError(
                f"`charges` must have the shape ({len(mapping)},), one per bead, "
                f"got {self.charges.shape}"
            )
        pairs = np.argwhere(np.triu(mapping.exclusion_matrix.toarray() == 0, 1))
        return pairs, COULOMB / self.permittivity * self.charges[pairs].prod(axis=1)

    def to_manifest(self) -> dict[str, float]:
        """Return the solvent under the keys of the file format. The charges are stored apart."""
        return {"permittivity": self.permittivity, "ionic_strength": self.ionic_strength}

    @classmethod
    def from_manifest(cls, manifest: dict[str, float], charges: np.ndarray) -> Self:
        """Return the term of `charges` in the solvent that `to_manifest` stored."""
        return cls(charges, manifest["permittivity"], manifest["ionic_strength"])
