"""A coarse-grained force field as an OpenMM force."""

from collections.abc import Sequence
from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np
import openmm

from cgplugin import modelfile
from cgplugin.cg.domain import check_domain
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.engine import Backend, create_backend
from cgplugin.errors import InputError, UnstableError
from cgplugin.openmm.plugin import check_force_type, import_openmmtorch
from cgplugin.openmm.serialization import SerializableCallback, decode_force_field
from cgplugin.runtime.files import PathLike
from cgplugin.units import KJ_PER_MOL, NANOMETER

_MAX_TORCH_BEAD_COUNT = 5_000  # the torch model repeats its pair search in every step
# NumPy multiplies by these zero-dimensional arrays faster than by floats.
_LENGTH_UNIT, _FORCE_UNIT = np.array(NANOMETER), np.array(NANOMETER / KJ_PER_MOL)


class EngineCallback(SerializableCallback):
    """The computation of a `PythonForce`.

    Its arguments are the content of a force field's file and, optionally, the beads' particle
    indices. OpenMM 8.5 has no `PythonForce.setParticles`, so the callback selects them.
    """

    @cached_property
    def _backend(self) -> Backend:
        return create_backend(decode_force_field(self._arguments[0]))

    @cached_property
    def _particles(self) -> np.ndarray | None:
        return np.array(self._arguments[1]) if len(self._arguments) > 1 else None

    @cached_property
    def _is_identity(self) -> bool:
        return np.array_equal(np.asarray(self._particles), np.arange(self._backend.bead_count))

    def __call__(self, state: openmm.State) -> tuple[float, np.ndarray]:
        """Return the energy in kJ/mol and the forces (particles, 3) in kJ/mol/nm."""
        # The Quantity is in nm already, and `value_in_unit` would cost more than the forces.
        positions, cell = state.getPositions(asNumpy=True)._value * _LENGTH_UNIT, None
        force_field = self._backend.force_field
        if force_field.cell is not None:
            cell = state.getPeriodicBoxVectors(asNumpy=True)._value * NANOMETER
        if (particles := self._particles) is None or (
            self._is_identity and len(positions) == len(particles)
        ):
            energy, forces = self._backend.evaluate_frame(positions, cell)
        elif len(positions) <= particles.max():
            raise InputError(
                f"the force's `particles` include the index {particles.max()}, but the System has "
                f"{len(positions)} particles"
            )
        else:
            forces = np.zeros_like(positions)
            energy, forces[particles] = self._backend.evaluate_frame(positions[particles], cell)
        if cell is not None:
            check_domain(force_field, force_field.mapping, cell)
        if not isfinite(energy):  # the Reference platform would continue with NaN
            raise UnstableError("the beads' positions are not finite; use a shorter time step")
        forces *= _FORCE_UNIT
        return energy / KJ_PER_MOL, forces


def python_force(
    force_field: ForceField | PathLike, *, particles: Sequence[int] | None = None
) -> openmm.PythonForce:
    """Return the prior and network as a `PythonForce`, evaluated by the compiled engine.

    `particles` are the indices of the beads in the System. By default, the System must consist of
    the beads.
    """
    return create_force(load_force_field(force_field), "python", particles)


def torch_force(
    force_field: ForceField | PathLike, *, particles: Sequence[int] | None = None
) -> Any:
    """Return the prior and network as a force of openmm-torch, evaluated by torch in float64.

    The force is a `PythonTorchForce` if openmm-torch has that class. Otherwise it is a TorchScript
    `TorchForce`, which needs no Python at run time. `particles` is as in `python_force`.
    """
    return create_force(load_force_field(force_field), "torch", particles)


def create_force(force_field: ForceField, force_type: str, particles: Sequence[int] | None) -> Any:
    """Return the force of `python_force` for "python", or that of `torch_force` for "torch"."""
    check_force_type(force_type, len(force_field.mapping), _MAX_TORCH_BEAD_COUNT)
    selection = () if particles is None else (_validate_particles(particles, force_field),)
    arguments = modelfile.encode_contents(force_field.to_stored()), *selection
    if force_type == "python":
        force = openmm.PythonForce(EngineCallback(*arguments))
    elif hasattr(plugin := import_openmmtorch(), "PythonTorchForce"):
        from cgplugin.openmm.torch_callbacks import BeadTorchCallback

        force = plugin.PythonTorchForce(BeadTorchCallback(*arguments))
    else:
        from cgplugin.openmm.script import script_module
        from cgplugin.openmm.torch_energies import BeadEnergy

        force = plugin.TorchForce(script_module(BeadEnergy(force_field, *selection)))
    force.setUsesPeriodicBoundaryConditions(force_field.cell is not None)
    force.setName("cgplugin")
    return force


def _validate_particles(particles: Sequence[int], force_field: ForceField) -> list[int]:
    indices, count = np.asarray(particles), len(force_field.mapping)
    is_integer = indices.shape == (count,) and indices.dtype.kind in "iu"
    if not (is_integer and indices.min() >= 0 and len(np.unique(indices)) == count):
        raise InputError(
            f"`particles` must be {count} distinct non-negative integers, one per bead, got "
            f"{np.array2string(indices, threshold=20)}"
        )
    return indices.tolist()
