"""A force field in a System that has other particles, or a second copy of its beads."""

import numpy as np
import openmm
import pytest
from models import LENGTH, STIFFNESS, create_harmonic_chain
from openmm_routes import force, install_plugin, mock_plugin, real_plugin  # noqa: F401

from cgplugin.errors import InputError
from cgplugin.openmm import add_beads, create_system, python_force, torch_force
from cgplugin.units import KJ_PER_MOL

MODEL = create_harmonic_chain()


def evaluate_system(system, positions):
    """Return the energy in eV and the forces in eV/Å, after serializing and loading `system`."""
    system = openmm.XmlSerializer.deserialize(openmm.XmlSerializer.serialize(system))
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    context.setPositions(positions / 10)
    state = context.getState(energy=True, forces=True)
    forces = state.getForces(asNumpy=True)._value
    return state.getPotentialEnergy()._value * KJ_PER_MOL, forces * KJ_PER_MOL / 10


def check_harmonic_bonds(system, bonds):
    positions = np.random.default_rng(0).uniform(0, 5, (system.getNumParticles(), 3))
    expected_energy, expected_forces = 0.0, np.zeros_like(positions)
    for i, j in bonds:
        length = np.linalg.norm(vector := positions[j] - positions[i])
        expected_energy += STIFFNESS / 2 * (length - LENGTH) ** 2
        expected_forces[[i, j]] += np.outer([1, -1], STIFFNESS * (1 - LENGTH / length) * vector)
    energy, forces = evaluate_system(system, positions)
    assert energy == pytest.approx(expected_energy, rel=1e-5)
    np.testing.assert_allclose(forces, expected_forces, atol=1e-3)


def test_other_particles_and_a_second_copy_can_be_added(force):  # noqa: F811
    system = create_system(MODEL, force)
    system.addParticle(40)
    assert add_beads(system, MODEL, force) == range(4, 7)
    system.addParticle(50)
    masses = [system.getParticleMass(index)._value for index in range(8)]
    assert masses == pytest.approx([*MODEL.mapping.masses, 40, *MODEL.mapping.masses, 50])
    check_harmonic_bonds(system, [(0, 1), (1, 2), (4, 5), (5, 6)])


@pytest.mark.parametrize("particles", [[4, 0, 2], [2, 0, 1]])
def test_a_force_acts_on_its_particles_in_their_order(force, particles):  # noqa: F811
    system, create_force = openmm.System(), python_force if force == "python" else torch_force
    system.addForce(create_force(MODEL, particles=particles))
    for _ in range(max(particles) + 1):
        system.addParticle(10)
    check_harmonic_bonds(system, [particles[:2], particles[1:]])
    system.addForce(create_force(MODEL, particles=[0, 1, 9]))
    with pytest.raises(openmm.OpenMMException, match=r"include the index 9|expected 10 particles"):
        evaluate_system(system, np.eye(system.getNumParticles(), 3))


@pytest.mark.parametrize("particles", [[0, 1], [0, 1, 1], [-1, 0, 1], [0.0, 1.0, 2.0], []])
def test_invalid_particles_are_rejected(particles):
    with pytest.raises(InputError, match="`particles` must be 3 distinct non-negative integers"):
        python_force(MODEL, particles=particles)
