"""The computations of `PythonTorchForce`. Serialized Systems hold these classes' paths."""

from abc import ABC, abstractmethod
from typing import Any

import openmm
import torch
from torch import Tensor, nn

from cgplugin.cg.model import compute_energies_and_forces
from cgplugin.openmm.serialization import (
    SerializableCallback,
    decode_force_field,
    decode_multipole_term,
)
from cgplugin.openmm.torch_energies import BeadEnergy, check_finite


class _AutogradCallback(SerializableCallback, ABC):
    """Differentiates an energy module, which is built from `arguments` on first use."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._modules: dict[torch.device, tuple[nn.Module, bool]] = {}

    @abstractmethod
    def _create_module(self) -> tuple[nn.Module, bool]:
        """Return the energy module, and whether it takes box vectors."""

    def __call__(self, state: openmm.State, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the energy in kJ/mol and contiguous forces (N, 3) in kJ/mol/nm."""
        check_finite(positions)
        if (device := positions.device) not in self._modules:
            module, is_periodic = self._create_module()
            self._modules[device] = module.to(device), is_periodic
        module, is_periodic = self._modules[device]
        cells = []
        if is_periodic:
            cells = [torch.tensor(state.getPeriodicBoxVectors(asNumpy=True)._value, device=device)]
        energy, forces = compute_energies_and_forces(
            lambda x: module(x, *cells), positions.double()
        )
        return energy, forces.to(positions.dtype).contiguous()


class BeadTorchCallback(_AutogradCallback):
    """Evaluates a coarse-grained force field. It takes the arguments of `EngineCallback`."""

    def _create_module(self) -> tuple[nn.Module, bool]:
        force_field = decode_force_field(self._arguments[0])
        return BeadEnergy(force_field, *self._arguments[1:]), force_field.cell is not None


class MultipoleTorchCallback(_AutogradCallback):
    """Evaluates the multipole energy. It takes the arguments of `MultipoleCallback`."""

    def _create_module(self) -> tuple[nn.Module, bool]:
        from cgplugin.openmm.torch_multipoles import ParticleMultipoleEnergy

        return ParticleMultipoleEnergy(*decode_multipole_term(*self._arguments)), False
