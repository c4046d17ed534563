"""A coarse-grained force field as a torch module in OpenMM's units, nm and kJ/mol."""

import numpy as np
import torch
from torch import Tensor, nn

from cgplugin.cg.domain import compute_density, compute_density_range
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.model import Energy
from cgplugin.units import KJ_PER_MOL, NANOMETER


class BeadEnergy(nn.Module):
    """The energy of a force field, with checks of its input. TorchScript can compile it.

    `particles` are the indices of the beads in a System that may have other particles too.
    """

    particles: Tensor

    def __init__(self, force_field: ForceField, particles: list[int] | None = None) -> None:
        super().__init__()
        self.register_buffer("particles", torch.tensor(particles or [], dtype=torch.int64))
        self.min_particle_count = max(particles or [-1]) + 1
        self.energy = Energy(force_field)
        self.bead_count, self.cutoff = len(force_field.mapping), float(force_field.cutoff)
        self.length_unit, self.energy_unit = NANOMETER, KJ_PER_MOL
        self.unit_cell_density = compute_density(force_field.mapping, np.eye(3))
        self.min_density, self.max_density = map(float, compute_density_range(force_field))

    def forward(self, positions: Tensor, box_vectors: Tensor | None = None) -> Tensor:
        """Return the energy in kJ/mol of `positions` (N, 3) in `box_vectors` (3, 3), in nm."""
        cells: Tensor | None = None
        if box_vectors is not None:
            cell = box_vectors.double() * self.length_unit
            self.check_cell(cell.detach())
            cells = cell[None]
        if 0 < self.min_particle_count <= positions.shape[0]:
            positions = positions[self.particles]
        elif self.min_particle_count > self.bead_count:
            raise ValueError(
                f"expected {self.min_particle_count} particles or more, got {positions.shape[0]}"
            )
        if positions.shape[0] != self.bead_count:
            raise ValueError(f"expected {self.bead_count} beads, got {positions.shape[0]}")
        check_finite(positions)
        energy = self.energy(positions.double()[None] * self.length_unit, cells)[0]
        return (energy / self.energy_unit).to(positions.dtype)

    def check_cell(self, cell: Tensor) -> None:
        """Raise if `cell` (3, 3) in Å is narrower than two cutoffs, or gives an invalid density."""
        if 2 * self.cutoff * float(cell.inverse().square().sum(0).max().sqrt()) > 1:
            raise ValueError(f"the box cannot hold the cutoff of {self.cutoff} angstrom")
        density = self.unit_cell_density / float(cell.det().abs())
        if density < self.min_density or density > self.max_density:
            raise ValueError(
                f"the force field is valid at a density of {self.min_density} to "
                f"{self.max_density} g/cm^3, got {density} g/cm^3"
            )


def check_finite(positions: Tensor) -> None:
    """Raise `ValueError` if `positions` contain NaN or infinity."""
    if not bool(positions.isfinite().all()):
        raise ValueError("the particles' positions are not finite; use a shorter time step")
