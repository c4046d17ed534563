"""Create an OpenMM Topology, System or Simulation from a coarse-grained force field."""

import secrets

import numpy as np
import openmm
from openmm import app, unit

from cgplugin.cg.domain import check_domain
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.cg.transfer import transfer_to_particles
from cgplugin.dynamics.langevin import FRICTION
from cgplugin.io.bead_topology import create_bead_topology, find_bead_types
from cgplugin.numerics import cells
from cgplugin.openmm.forces import create_force
from cgplugin.runtime.files import PathLike
from cgplugin.units import NANOMETER


def create_topology(force_field: ForceField | PathLike) -> app.Topology:
    """Return a Topology of the beads, with their bonds and any cell."""
    force_field = load_force_field(force_field)
    return create_bead_topology(force_field.mapping, force_field.cell)


def create_system(force_field: ForceField | PathLike, force: str = "python") -> openmm.System:
    """Return a System of the beads, with their masses, forces and any cell.

    `force` is "python" for the compiled engine, or "torch" for openmm-torch. Particles that are
    added to the System later do not interact with the force field.
    """
    system = openmm.System()
    add_beads(system, force_field, force)
    return system


def add_beads(
    system: openmm.System, force_field: ForceField | PathLike, force: str = "python"
) -> range:
    """Append the beads to `system`, with their masses and forces, and return their indices.

    The force field acts between these beads only. Its cell, if any, becomes the System's default
    box. `force` is as in `create_system`.
    """
    force_field, offset = load_force_field(force_field), system.getNumParticles()
    add_forces(system, force_field, force, offset=offset)
    return range(offset, offset + len(force_field.mapping))


def add_forces(
    system: openmm.System, force_field: ForceField, force: str, group: int = 0, offset: int = 0
) -> None:
    """Add the force field to force group `group`, for the particles from index `offset` on.

    This also sets the cell and the particles' masses, and appends any particles that are missing.
    """
    particles = range(offset, offset + len(force_field.mapping))
    if force_field.cell is not None:
        cells.check_cutoff(force_field.cell, force_field.cutoff)
    # OpenMM identifies molecules by their bonds, so these have a force constant of zero.
    bonds = openmm.HarmonicBondForce()
    for i, j in force_field.connectivity:
        bonds.addBond(particles[i], particles[j], 0.0, 0.0)
    for term in (create_force(force_field, force, particles), bonds):
        term.setForceGroup(group)
        system.addForce(term)
    for _ in range(system.getNumParticles(), particles.stop):
        system.addParticle(0)
    for particle, mass in zip(particles, force_field.mapping.masses, strict=True):
        system.setParticleMass(particle, mass)
    if force_field.cell is not None:
        system.setDefaultPeriodicBoxVectors(*force_field.cell / NANOMETER)


def apply_to_topology(force_field: ForceField, topology: app.Topology) -> ForceField:
    """Return the force field for the particles of `topology`, as `find_bead_types` types them."""
    types = find_bead_types(force_field.mapping, topology)
    vectors = topology.getPeriodicBoxVectors()
    cell = None if vectors is None else np.array(vectors.value_in_unit(unit.angstrom))
    applied = transfer_to_particles(force_field, types, len(types), cell)
    check_domain(force_field, applied.mapping, cell)
    return applied


def create_simulation(
    force_field: ForceField | PathLike,
    force: str = "python",
    *,
    timestep: unit.Quantity | float | None = None,
    friction: unit.Quantity | float = FRICTION,
    seed: int | None = None,
    platform: str = "Reference",
) -> app.Simulation:
    """Return an NVT Langevin Simulation at the model's temperature, with positions and velocities.

    `timestep` defaults to the model's. Without a unit, it is in fs and `friction` in 1/fs. `force`
    is as in `create_system`. The Reference platform has the least overhead per step.
    """
    force_field = load_force_field(force_field)
    timestep = force_field.timestep if timestep is None else timestep
    integrator = openmm.LangevinMiddleIntegrator(
        force_field.temperature,
        friction if unit.is_quantity(friction) else friction / unit.femtosecond,
        timestep if unit.is_quantity(timestep) else timestep * unit.femtosecond,
    )
    seed = secrets.randbits(30) if seed is None else seed
    seed = seed % (2**31 - 1) + 1  # OpenMM replaces 0 with a random seed
    integrator.setRandomNumberSeed(seed)
    simulation = app.Simulation(
        create_topology(force_field),
        create_system(force_field, force),
        integrator,
        openmm.Platform.getPlatformByName(platform),
    )
    simulation.context.setPositions(force_field.starts[0].astype(float) * unit.angstrom)
    simulation.context.setVelocitiesToTemperature(force_field.temperature, seed)
    return simulation
