"""Add the energy of geometry-dependent multipoles to a System."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import openmm
from openmm import app

from cgplugin.chemistry.inputs import PERIODIC_HINT, MoleculeLike
from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.pairs import AMOEBA_SCALES, check_scales
from cgplugin.electrostatics.term import MultipoleTerm
from cgplugin.errors import InputError
from cgplugin.multipoles.model import MultipoleModel, as_multipole_model
from cgplugin.openmm.matching import FragmentMatch, get_forces, match_particles
from cgplugin.openmm.nonbonded import check_no_offsets
from cgplugin.openmm.plugin import check_force_type, import_openmmtorch
from cgplugin.openmm.serialization import (
    SerializableCallback,
    decode_multipole_term,
    encode_multipole_term,
)
from cgplugin.openmm.virtual_sites import find_site_parents
from cgplugin.runtime.files import PathLike
from cgplugin.units import KJ_PER_MOL, NANOMETER

_MAX_TORCH_ATOM_COUNT = 500  # the memory of the torch model is quadratic in it


class MultipoleCallback(SerializableCallback):
    """The computation of a `PythonForce`. Its arguments come from `encode_multipole_term`."""

    @cached_property
    def _term_and_particles(self) -> tuple[MultipoleTerm, np.ndarray]:
        return decode_multipole_term(*self._arguments)

    def __call__(self, state: openmm.State) -> tuple[float, np.ndarray]:
        """Return the energy in kJ/mol and the forces (N, 3) on all particles in kJ/mol/nm."""
        term, particles = self._term_and_particles
        positions = state.getPositions(asNumpy=True)._value
        _, energy, term_forces = term.compute_forces(positions[particles] * NANOMETER)
        forces = np.zeros(positions.shape)
        forces[particles] = term_forces * (NANOMETER / KJ_PER_MOL)
        return energy / KJ_PER_MOL, forces


def add_multipole_force(
    system: openmm.System,
    molecule: MoleculeLike,
    topology: app.Topology | None = None,
    *,
    atoms: Sequence[int] | None = None,
    force: str = "python",
    scales: Sequence[float] = AMOEBA_SCALES,
    model: MultipoleModel | PathLike = "multipoles",
) -> Any:
    """Add the multipole energy of `molecule` to a non-periodic System, and return the new force.

    The multipoles are predicted again in every step. The force is a `PythonForce`, or with
    `force="torch"` a force of openmm-torch. `scales` are as in `MultipoleCalculator`.

    With a `topology`, every copy of `molecule` among the particle indices `atoms` is found by its
    bonds. Without one, `atoms` must be the molecule's particles, in its order. The force
    replaces the Coulomb terms between those particles, but not those with other particles.
    """
    if system.usesPeriodicBoundaryConditions():
        raise InputError(f"the System is periodic; {PERIODIC_HINT}")
    model, scales = as_multipole_model(model), check_scales(scales)
    model.require_equivariant()
    structure = model.prepare(molecule)
    matches = match_particles(system, structure, topology, atoms)
    particles = np.concatenate([match.particles for match in matches])
    check_force_type(force, len(particles), _MAX_TORCH_ATOM_COUNT)
    replaced = {*particles.tolist(), *find_site_parents(system, set(particles.tolist()))}
    _check_replaceable(system, replaced)
    arguments = encode_multipole_term(model, _join_matches(structure, matches), particles, scales)
    multipole_force = _create_force(force, arguments)
    multipole_force.setName("cgplugin multipoles")
    for nonbonded in get_forces(system, openmm.NonbondedForce):
        _remove_coulomb(nonbonded, replaced)
    system.addForce(multipole_force)
    return multipole_force


def _join_matches(structure: Structure, matches: list[FragmentMatch]) -> Structure:
    """Return a structure with one fragment per match, at arbitrary positions without overlaps."""
    atoms, bonds, offset = np.concatenate([match.atoms for match in matches]), [], 0
    for match in matches:
        renumbered = match._replace(particles=offset + np.arange(len(match.atoms)))
        index_map = renumbered.build_index_map(structure)
        bonds.append(index_map[structure.bonds[:, index_map[structure.bonds[0]] >= 0]])
        offset += len(match.atoms)
    fragments = np.repeat(np.arange(len(matches)), [len(match.atoms) for match in matches])
    charges = structure.fragment_charges[[match.fragment for match in matches]]
    positions = structure.positions[atoms] + 1e3 * fragments[:, None]
    return Structure("", structure.numbers[atoms], positions, np.hstack(bonds), fragments, charges)


def _create_force(force_type: str, arguments: tuple) -> Any:
    if force_type == "python":
        return openmm.PythonForce(MultipoleCallback(*arguments))
    if hasattr(plugin := import_openmmtorch(), "PythonTorchForce"):
        from cgplugin.openmm.torch_callbacks import MultipoleTorchCallback

        return plugin.PythonTorchForce(MultipoleTorchCallback(*arguments))
    from cgplugin.openmm.torch_multipoles import trace_multipoles

    return plugin.TorchForce(trace_multipoles(*decode_multipole_term(*arguments)))


def _check_replaceable(system: openmm.System, particles: set[int]) -> None:
    if get_forces(system, openmm.AmoebaMultipoleForce):
        raise InputError(
            "the System has an AmoebaMultipoleForce, so its multipoles would count twice; remove it"
        )
    has_custom_force = bool(get_forces(system, openmm.CustomNonbondedForce))
    for force in get_forces(system, openmm.NonbondedForce):
        check_no_offsets(force, particles)
        if has_custom_force and len(particles) < force.getNumParticles():
            raise InputError(
                f"multipoles on {len(particles)} of {force.getNumParticles()} particles need new "
                "exceptions, which the System's CustomNonbondedForce cannot reproduce; include all "
                "particles, or use `set_charges`"
            )


def _remove_coulomb(force: openmm.NonbondedForce, particles: set[int]) -> None:
    """Remove the Coulomb terms between `particles`, and keep their Lennard-Jones terms."""
    exception_pairs = set()
    for index in range(force.getNumExceptions()):
        i, j, _, *sigma_and_epsilon = force.getExceptionParameters(index)
        if particles.issuperset((i, j)):
            force.setExceptionParameters(index, i, j, 0.0, *sigma_and_epsilon)
            exception_pairs.add((min(i, j), max(i, j)))
    lennard_jones = {i: [q._value for q in force.getParticleParameters(i)[1:]] for i in particles}
    if len(particles) == force.getNumParticles():
        for particle in particles:
            force.setParticleParameters(particle, 0.0, *lennard_jones[particle])
        return
    for i, j in combinations(sorted(particles), 2):
        if (i, j) not in exception_pairs:
            (sigma_i, epsilon_i), (sigma_j, epsilon_j) = lennard_jones[i], lennard_jones[j]
            force.addException(i, j, 0.0, (sigma_i + sigma_j) / 2, (epsilon_i * epsilon_j) ** 0.5)
