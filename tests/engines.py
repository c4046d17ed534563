"""Helpers that use OpenMM as an independent reference, in Å and eV."""

import numpy as np
import openmm
from ase.data import atomic_masses
from openmm import unit

from cgplugin.units import KJ_PER_MOL


def create_bare_system(numbers, *forces):
    system = openmm.System()
    for mass in atomic_masses[numbers]:
        system.addParticle(mass)
    for force in forces:
        system.addForce(force)
    return system


def create_context(system, positions, timestep=0.0002):
    reference = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(timestep), reference)
    context.setPositions(positions if unit.is_quantity(positions) else np.array(positions) / 10)
    context.computeVirtualSites()
    return context


def evaluate_system(system, positions):
    state = create_context(system, positions).getState(energy=True, forces=True)
    energy, forces = state.getPotentialEnergy()._value, state.getForces(asNumpy=True)._value
    return energy * KJ_PER_MOL, forces * KJ_PER_MOL / 10


def find_force(system, force_type):
    return next(force for force in system.getForces() if isinstance(force, force_type))
