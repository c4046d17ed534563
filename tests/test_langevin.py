"""The Langevin integrator's ensemble, the time-step test, and the start structures."""

from dataclasses import replace

import numpy as np
import pytest
from models import KT, LENGTH, STIFFNESS, compute_bond_temperature, create_harmonic_chain

from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.starts import find_torsional_minima, start_positions
from cgplugin.dynamics.timestep import estimate_stability_limit, select_timestep
from cgplugin.engine import create_backend
from cgplugin.numerics.geometry import compute_angle_cosines, compute_dihedrals
from cgplugin.units import ACCELERATION


def sample_equilibrium(model):
    return Replicas(model, start_positions(model, 64), friction=0.01).sample(200e3, 100)[50:]


def test_harmonic_modes_have_the_target_temperature():
    frames = sample_equilibrium(create_harmonic_chain())
    assert compute_bond_temperature(frames) == pytest.approx(300, rel=0.015)
    cosines = compute_angle_cosines(frames, np.array([[0, 1, 2]]))
    assert cosines.var() == pytest.approx(1 / 3, rel=0.03)  # a free angle has a uniform cosine


def test_every_bead_has_the_target_kinetic_temperature():
    model = create_harmonic_chain()
    replicas = Replicas(model, start_positions(model, 4000), friction=0.01)
    replicas.sample(2000, 2000)
    kts = (replicas.velocities**2).mean((0, 2)) * model.mapping.masses / ACCELERATION
    np.testing.assert_allclose(kts, KT, rtol=0.04)


def test_energy_is_conserved_without_friction(alanine):
    timestep, masses = 0.25, alanine.mapping.masses[:, None] / ACCELERATION
    replicas = Replicas(alanine, alanine.starts[:4], timestep=timestep, friction=0)
    backend, totals, potentials = create_backend(alanine), [], []
    for time in range(0, 20_000, 500):
        list(replicas.run(time, 500))
        energies, forces = backend.evaluate(replicas.positions)
        on_step_velocities = replicas.velocities + timestep / 2 * forces / masses
        totals.append(energies + (masses * on_step_velocities**2).sum((1, 2)) / 2)
        potentials.append(energies)
    assert np.ptp(totals, axis=0).max() < 0.01 * KT < 0.01 * np.ptp(potentials, axis=0).min()


def test_a_trajectory_does_not_depend_on_the_thread_or_replica_count(alanine):
    def sample_frames(replica_count, threads, seed=5):
        replicas = Replicas(alanine, alanine.starts[:replica_count], seed=seed, threads=threads)
        return replicas.sample(3000, 100)

    frames = sample_frames(61, 3)
    np.testing.assert_array_equal(frames, sample_frames(61, 1))
    np.testing.assert_array_equal(frames[:, :2], sample_frames(2, 2))
    assert not np.allclose(frames[:, :2], sample_frames(2, 2, seed=6), atol=0.1)


def test_stability_limit_is_that_of_the_fastest_mode():
    model = create_harmonic_chain()
    masses = model.mapping.masses
    # At a right angle the two bonds do not couple.
    frequency = np.sqrt(STIFFNESS * ACCELERATION * (1 / masses[0] + 1 / masses[1]))
    assert estimate_stability_limit(model) == pytest.approx(2 / frequency, rel=0.02)


def test_selected_timestep_is_long_and_unbiased():
    model = select_timestep(replace(create_harmonic_chain(), timestep=0.0))
    assert 0.5 < model.timestep / estimate_stability_limit(model) < 0.9
    frames = sample_equilibrium(model)
    assert compute_bond_temperature(frames) == pytest.approx(300, rel=0.03)
    lengths = np.linalg.norm(np.diff(frames, axis=2), axis=-1)
    assert lengths.mean() == pytest.approx(LENGTH, abs=0.01)


@pytest.mark.parametrize("seed", range(8))
def test_boltzmann_starts_reproduce_the_population_of_the_rare_basin(alanine, seed):
    phi = compute_dihedrals(start_positions(alanine, 100, seed=seed), np.array([[1, 2, 3, 5]]))
    assert 1 <= np.sum((phi > 0) & (phi < 2.2)) <= 3


def test_torsional_minima_are_stationary_and_sampled_with_boltzmann_weights(alanine):
    backend, (positions, energies) = create_backend(alanine), find_torsional_minima(alanine)
    assert 3 <= len(positions) <= 6
    assert np.abs(backend.evaluate(positions)[1]).max() < 0.02
    start_energies = backend.evaluate(start_positions(alanine, 300, "minima"))[0]
    weights = np.exp(-(energies - energies.min()) / KT)
    expected = 300 * weights.max() / weights.sum()
    assert np.sum(start_energies == start_energies.min()) == pytest.approx(expected, abs=1)
