"""The Triton backend against the CPU backend: on a GPU if there is one, else in the interpreter."""

import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from models import (
    add_bead_charges,
    add_random_network,
    assert_same_forces,
    compute_bond_temperature,
    create_chain_mapping,
    create_harmonic_chain,
    create_liquid,
    create_peptide,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from cgplugin import engine
from cgplugin.dynamics import tempering
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.dynamics.langevin import Replicas
from cgplugin.engine import create_backend
from cgplugin.engine.torch_backend import TorchBackend
from cgplugin.errors import InputError, UnstableError
from cgplugin.nn.architecture import Architecture
from cgplugin.units import ACCELERATION, BOLTZMANN

triton = pytest.importorskip("triton")

from cgplugin.engine.gpu import backend as backend_module  # noqa: E402
from cgplugin.engine.gpu import neighbors  # noqa: E402
from cgplugin.engine.gpu.backend import TritonBackend  # noqa: E402

DEVICE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
if DEVICE.type == "cuda" and not torch.cuda.is_available():
    pytest.skip("needs a CUDA device or TRITON_INTERPRET=1", allow_module_level=True)
requires_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA device")
TRICLINIC_CELL = np.array([[15.0, 0, 0], [4, 14, 0], [-3, 5, 16]])


@pytest.fixture
def dynamic_lists(monkeypatch):
    """Make small systems use the Verlet list and the cell list of large ones."""
    monkeypatch.setattr(neighbors, "MAX_STATIC_BEAD_COUNT", 0)
    monkeypatch.setattr(neighbors, "MIN_CELL_LIST_BEAD_COUNT", 0)


def assert_matches_cpu(force_field, positions, cells=None, backend=None):
    energies, forces = (backend or TritonBackend(force_field, DEVICE)).evaluate(positions, cells)
    expected_energies, expected_forces = create_backend(force_field).evaluate(positions, cells)
    assert_same_forces(forces, expected_forces)
    assert_allclose(energies, expected_energies, rtol=1e-5, atol=1e-5 * positions.shape[1])


def create_state(force_field, positions, *, seed=0, **options):
    """Return the CPU driver, and a state with its initial velocities and constants."""
    driver = Replicas(force_field, positions, seed=seed, **options)
    return driver, deepcopy(driver._state)


def create_gas(bead_count=24, cell=TRICLINIC_CELL):
    """Return beads with a pair table of 3.5 Å and no network, which is cheap to interpret."""
    return create_liquid(cell, bead_count).without_network()


def test_bundled_molecule_with_charges_matches_cpu(alanine):
    model = replace(add_bead_charges(alanine), type_energies=np.linspace(1, 2, 50))
    assert_matches_cpu(model, alanine.starts[:2])


@pytest.mark.parametrize(
    "architecture",
    [
        Architecture(3, 1, 5, 4.0),
        pytest.param(Architecture(70, 3, 10, 4.0), marks=pytest.mark.slow),
        pytest.param(Architecture(128, 2, 50, 6.0), marks=pytest.mark.slow),
        pytest.param(Architecture(256, 1, 10, 6.0), marks=pytest.mark.slow),
    ],
    ids=lambda architecture: f"{architecture.features} features",
)
def test_any_feature_count_matches_cpu(alanine, architecture):
    assert_matches_cpu(
        add_random_network(alanine.select_terms({}), architecture), alanine.starts[:1]
    )


def test_bonded_terms_match_cpu_at_any_angle():
    model, rng = create_peptide("ALA GLY VAL ALA GLY"), np.random.default_rng(0)
    bonds = rng.normal(size=(12, 5, 3))
    bonds[:4] = [1, 0, 0] + 0.15 * bonds[:4]  # nearly straight angles switch the dihedrals off
    bonds[0] = [1, 0, 0]
    positions = np.cumsum(3.8 * bonds / np.linalg.norm(bonds, axis=2, keepdims=True), axis=1)
    assert_matches_cpu(model.select_terms({"torsions": model.prior["torsions"]}), positions)
    assert_matches_cpu(model, 1.4 * positions)  # beyond the range of the bond tables


@pytest.mark.parametrize("cutoff", [3.0, pytest.param(5.0, marks=pytest.mark.slow)])
def test_wrapped_molecules_in_a_triclinic_cell_match_cpu(cutoff):
    cell = 0.8 * TRICLINIC_CELL
    model = create_liquid(
        cell, 4, create_chain_mapping([6, 8, 7, 6]), architecture=Architecture(8, 1, 6, cutoff)
    )
    shifts = np.random.default_rng(0).integers(-2, 3, (1, 16, 3)) @ cell
    assert_matches_cpu(model, model.starts[:1] + shifts)


@pytest.mark.slow
@pytest.mark.usefixtures("dynamic_lists")
def test_cell_list_matches_cpu_when_cells_change():
    cell = TRICLINIC_CELL * [[1.7], [0.9], [0.6]]  # 4 × 2 × 1 bins
    model, rng = create_gas(24, cell), np.random.default_rng(0)
    backend, fractions = TritonBackend(model, DEVICE), rng.uniform(-1, 1, (2, 24, 3))
    slab = cell * [[1], [1], [0]]
    for cells in ([cell, 1.1 * cell], [0.8 * cell] * 2, [slab] * 2):
        assert_matches_cpu(model, fractions @ cell, np.array(cells), backend)
        pairs = backend._workspaces[2].pairs  # ascending order makes the sums reproducible
        for row, count in zip(pairs.neighbors.tolist(), pairs.counts.tolist(), strict=True):
            assert row[:count] == sorted(row[:count])


@pytest.mark.usefixtures("dynamic_lists")
def test_overflow_of_bins_and_lists_is_recovered(monkeypatch):
    monkeypatch.setattr(neighbors, "INITIAL_CAPACITY", 8)
    model = create_gas(14, np.diag([12.0, 8, 8]))
    backend = TritonBackend(model, DEVICE)
    positions = np.random.default_rng(0).uniform(0, 4, (1, 14, 3))
    assert_matches_cpu(model, positions, backend=backend)
    pairs = backend._workspaces[1].pairs
    assert min(pairs.capacity, pairs._bin_capacity) > 8


@pytest.mark.usefixtures("dynamic_lists")
def test_overflow_during_integration_repeats_the_interval(monkeypatch):
    monkeypatch.setattr(neighbors, "INITIAL_CAPACITY", 8)
    model = replace(create_gas(12), cell=None)
    directions = np.random.default_rng(0).normal(size=(1, 12, 3))
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    _, state = create_state(model, 9 * directions, friction=0, temperature=1e9)
    state.velocities[:] = -3.6 * directions / state.timestep  # all beads converge in two steps
    expected_positions, expected_velocities = state.positions.copy(), state.velocities.copy()
    for _ in range(3):
        forces = create_backend(model).evaluate(expected_positions)[1]
        expected_velocities += state.coefficients[..., :1] * forces
        expected_positions += state.timestep * expected_velocities
    backend = TritonBackend(model, DEVICE)
    backend.integrate(state, 3)
    assert backend._workspaces[1].pairs.capacity > 8
    assert_allclose(state.velocities, expected_velocities, atol=1e-8, rtol=0)


def test_large_batches_are_split(monkeypatch):
    monkeypatch.setattr(backend_module, "MAX_EVALUATION_ROW_COUNT", 6)
    model = create_harmonic_chain()
    assert_matches_cpu(model, model.starts + np.random.default_rng(0).normal(0, 0.2, (3, 3, 3)))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.usefixtures("dynamic_lists")
def test_a_non_finite_position_affects_only_its_frame():
    model = create_gas(4, np.diag([12.0, 8, 8]))
    positions = np.random.default_rng(0).uniform(0, 4, (2, 4, 3))
    positions[0, 1, 2] = np.nan
    energies, _ = TritonBackend(model, DEVICE).evaluate(positions)
    assert np.isnan(energies[0])
    assert energies[1] == pytest.approx(
        create_backend(model).evaluate_frame(positions[1])[0], rel=1e-5
    )


def test_invalid_arguments_are_refused(alanine):
    backend = TritonBackend(alanine, DEVICE)
    with pytest.raises(InputError, match=r"shape \(8, 3\); expected \(frames, 8, 3\)"):
        backend.evaluate(alanine.starts[0])
    with pytest.raises(InputError, match=r"`cells` has the shape \(3,\); expected"):
        backend.evaluate(alanine.starts[:2], np.ones(3))
    with pytest.raises(InputError, match="cannot hold the cutoff"):
        backend.evaluate(alanine.starts[:2], 5 * np.eye(3))


def test_steps_without_friction_match_cpu():
    model = create_harmonic_chain()
    driver, state = create_state(model, model.starts.repeat(2, axis=0), friction=0)
    frames, failure = TritonBackend(model, DEVICE).integrate(state, 3, [1, 3])
    driver.sample(3 * model.timestep, model.timestep)
    assert (failure, state.step, len(frames)) == (None, 3, 2)
    assert_array_equal(frames[1], state.positions)
    assert_allclose(state.positions, driver.positions, atol=1e-6, rtol=0)
    assert_allclose(state.velocities, driver.velocities, atol=1e-7, rtol=0)


def test_noise_is_normal_and_independent_at_each_replicas_temperature():
    model, temperatures = create_harmonic_chain().select_terms({}), np.tile([200.0, 450.0], 100)
    _, state = create_state(
        model, model.starts.repeat(200, 0), friction=99, temperature=temperatures
    )
    scale = np.sqrt(BOLTZMANN * ACCELERATION * temperatures[:, None] / model.mapping.masses)
    backend, samples = TritonBackend(model, DEVICE), []
    for seed, step in ((0, 0), (0, 1), (0, 2**32), (1, 0)):
        state.seed, state.step = seed, step
        backend.integrate(state, 1)
        samples.append(state.velocities / scale[..., None])
    samples = np.array(samples)
    for temperature_index in range(2):
        assert stats.kstest(samples[:, temperature_index::2].ravel(), "norm").pvalue > 0.01
    assert len(np.unique(samples.astype(np.float32))) > 0.99 * samples.size
    correlations = np.corrcoef(samples.reshape(-1, 9).T) - np.eye(9)
    assert np.abs(correlations).max() < 0.15


def assert_resumes_bitwise(model, positions, step_count):
    continuous, resumed = (create_state(model, positions, seed=3)[1] for _ in range(2))
    assert TritonBackend(model, DEVICE).integrate(continuous, 2 * step_count).failure is None
    for _ in range(2):  # a new backend builds its neighbor list at another step
        TritonBackend(model, DEVICE).integrate(resumed, step_count)
    assert_array_equal(resumed.positions, continuous.positions)
    assert_array_equal(resumed.velocities, continuous.velocities)


@pytest.mark.usefixtures("dynamic_lists")
def test_a_run_resumes_bitwise():
    model = create_gas(8, np.diag([12.0, 8, 8]))
    assert_resumes_bitwise(model, np.random.default_rng(0).uniform(0, 7, (1, 8, 3)), 1)


def test_an_instability_is_reported_as_on_the_cpu():
    model = create_harmonic_chain()
    positions = model.starts.repeat(2, axis=0)
    driver, state = create_state(model, positions, timestep=60, friction=0)
    frames, failure = TritonBackend(model, DEVICE).integrate(state, 4, range(1, 5))
    with pytest.raises(UnstableError) as error:
        driver.sample(4 * 60, 60)
    assert driver._format_failure(failure) == str(error.value)
    assert (len(frames), state.step) == (failure.step - 1, 0)
    assert_array_equal(state.positions, positions)


def test_cuda_selects_triton_only_if_it_is_installed(monkeypatch):
    monkeypatch.setattr(engine, "get_torch_device", lambda name: DEVICE)
    model = create_harmonic_chain()
    assert isinstance(create_backend(model, "cuda:0"), TritonBackend)
    assert isinstance(create_backend(model, "torch"), TorchBackend)
    monkeypatch.setattr(engine, "find_spec", lambda name: None)
    assert isinstance(create_backend(model, "cuda"), TorchBackend)


@pytest.mark.slow
def test_tempering_without_friction_matches_cpu(monkeypatch):
    monkeypatch.setattr(engine, "get_torch_device", lambda name: DEVICE)
    monkeypatch.setattr(tempering, "_SWAP_INTERVAL", 2)
    model, temperatures = create_harmonic_chain(), np.array([300.0, 330.0])
    positions = model.starts.repeat(4, 0)
    actual, expected = (
        tempering.ReplicaExchange(model, positions, temperatures, friction=0, device=device)
        for device in ("cuda", "cpu")
    )
    assert_allclose(actual.sample(30, 10), expected.sample(30, 10), atol=1e-5)
    assert actual.swap_counts[0, 0] == expected.swap_counts[0, 0] > 0


@requires_gpu
def test_a_large_box_matches_cpu_after_dynamics_and_resumes_bitwise():
    model = with_molecules("water", 5_000)
    assert_resumes_bitwise(model, model.starts[:1].repeat(2, axis=0), 300)
    backend, (_, state) = TritonBackend(model, DEVICE), create_state(model, model.starts[:1])
    for step_count in (3, 500):
        assert backend.integrate(state, step_count).failure is None
        assert_matches_cpu(model, state.positions, backend=backend)


@requires_gpu
def test_a_wide_network_on_many_replicas_matches_cpu_and_resumes_bitwise():
    architecture = Architecture(128, 3, 20, 6.0)
    model = create_liquid(
        2 * TRICLINIC_CELL, 60, create_chain_mapping([6, 8, 7, 6]), architecture=architecture
    )
    model.network.weights["readout.outnet.1.weight"] *= 0.01
    positions = model.starts.repeat(20, axis=0)
    assert_matches_cpu(model.select_terms({}, model.network), positions)
    assert_matches_cpu(model, positions)
    assert_resumes_bitwise(replace(model, timestep=0.5), positions, 100)


@requires_gpu
def test_each_replica_samples_its_temperature():
    model, temperatures = create_harmonic_chain(), np.tile([200.0, 450.0], 2_000)
    _, state = create_state(model, model.starts.repeat(4_000, 0), temperature=temperatures)
    frames, _ = TritonBackend(model, DEVICE).integrate(state, 20_000, range(4_000, 20_001, 400))
    for index in range(2):
        assert compute_bond_temperature(frames[:, index::2]) == pytest.approx(
            temperatures[index], 0.01
        )


@pytest.mark.slow
def test_all_kernels_compile_for_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_triton_kernels.py")
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert len({line.split()[0] for line in result.stdout.splitlines()}) == 11
