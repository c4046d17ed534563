"""The multipole energy as a torch module in OpenMM's units, nm and kJ/mol."""

import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cgplugin.electrostatics.term import MultipoleTerm
from cgplugin.electrostatics.torch_energy import MultipoleEnergy
from cgplugin.multipoles import torch_operations
from cgplugin.openmm.script import jit, script_module
from cgplugin.openmm.torch_energies import check_finite
from cgplugin.units import KJ_PER_MOL, NANOMETER


class ParticleMultipoleEnergy(nn.Module):
    """The multipole energy of those particles of a System whose indices are `particles`."""

    particles: Tensor

    def __init__(
        self, term: MultipoleTerm, particles: np.ndarray, operations: Any = torch_operations
    ) -> None:
        super().__init__()
        self.energy, self.operations = MultipoleEnergy(term), operations
        self.register_buffer("particles", torch.tensor(particles))

    def forward(self, positions: Tensor) -> Tensor:
        """Return the energy in kJ/mol from the `positions` (N, 3) of all particles, in nm."""
        selected = positions[self.particles].double() * NANOMETER
        return self.energy(selected, self.operations) / KJ_PER_MOL


class _HostEnergy(nn.Module):
    """Runs a trace on the CPU under every platform, because tracing fixes its constants' device."""

    def __init__(self, energy: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.energy = energy

    def forward(self, positions: Tensor) -> Tensor:
        check_finite(positions)
        return self.energy(positions.cpu().double()).to(positions)


def trace_multipoles(term: MultipoleTerm, particles: np.ndarray) -> nn.Module:
    """Return `ParticleMultipoleEnergy` as TorchScript. This needs a torch older than 2.16."""
    operations = SimpleNamespace(**vars(torch_operations))  # a trace cannot record Numba kernels
    operations.convolve = torch_operations.convolve_in_torch
    operations.multiply = torch_operations.multiply_in_torch
    energy = ParticleMultipoleEnergy(term, particles, operations)
    example = torch.zeros(int(particles.max()) + 1, 3, dtype=torch.float64)
    example[energy.particles] = torch.tensor(term.structure.positions / NANOMETER)
    # The warnings concern sizes that are constant. The variable number of close pairs is traced.
    with warnings.catch_warnings(action="ignore", category=jit.TracerWarning):
        traced = jit.trace(lambda positions: energy(positions), example, check_trace=False)
    return script_module(_HostEnergy(traced))
