"""The backends against the plain torch model, their interface, and the kernel cache."""

import os
import pickle
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import (
    CUDA,
    KT,
    LENGTH,
    STIFFNESS,
    add_random_network,
    assert_same_forces,
    create_chain_mapping,
    create_harmonic_chain,
    create_network_only,
)

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.model import Energy, compute_energies_and_forces
from cgplugin.cg.prior import Terms, tabulate_periodic
from cgplugin.engine import create_backend
from cgplugin.engine.integration import LangevinState
from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture
from cgplugin.training.settings import PRESETS
from cgplugin.units import ACCELERATION

DEVICES = ["cpu", "torch", CUDA]


def assert_matches_torch(force_field, positions, device="cpu"):
    energies, forces = create_backend(force_field, device).evaluate(positions)
    model, frames = Energy(force_field), torch.tensor(positions).double()
    expected_energies, expected_forces = compute_energies_and_forces(model, frames)
    np.testing.assert_allclose(energies, expected_energies, rtol=1e-5, atol=1e-4)
    for actual, expected in zip(forces, expected_forces.numpy(), strict=True):
        assert_same_forces(actual, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_bundled_model_matches_torch(alanine, device):
    assert_matches_torch(alanine, alanine.starts[:50], device)


def test_bundled_model_matches_torch_outside_its_table_ranges(alanine):
    noise = np.random.default_rng(0).normal(0, 0.7, (50, 8, 3))
    assert_matches_torch(alanine, alanine.starts[:50] + noise)


def test_paper_size_network_matches_torch(alanine):
    model = add_random_network(replace(alanine, prior={}), PRESETS["paper"].architecture)
    assert_matches_torch(model, alanine.starts[:30])


def test_dihedral_forces_are_exact_and_bounded_for_collinear_beads():
    table = tabulate_periodic(lambda angle: 1 + np.cos(angle - 1))
    prior = {"torsions": Terms.from_tables(np.array([[0, 1, 2, 3]]), [table])}
    line = np.outer(np.arange(4), [1.5, 0, 0])
    frames = line + np.random.default_rng(0).normal(0, 0.2, (50, 4, 3))
    model = ForceField(create_chain_mapping([6] * 4), prior, None, 300.0, 1.0, frames)
    assert_matches_torch(model, frames)
    energies, forces = create_backend(model).evaluate([line, line + 1e-6 * (frames[0] - line)])
    assert np.abs(energies).max() < 1e-9
    assert np.abs(forces).max() < 1e-6


@given(
    bead_count=st.integers(3, 40),
    features=st.integers(4, 70),
    interactions=st.integers(1, 3),
    gaussians=st.integers(2, 30),
    seed=st.integers(0, 99),
)
def test_any_architecture_matches_torch(bead_count, features, interactions, gaussians, seed):
    numbers = np.random.default_rng(seed).choice([6, 7, 8], bead_count).tolist()
    model = create_network_only(numbers, Architecture(features, interactions, gaussians, 5.0), seed)
    assert_matches_torch(model, model.starts)


@pytest.mark.slow
def test_narrower_simd_vectors_match_torch(tmp_path):
    test = f"{__file__}::test_paper_size_network_matches_torch"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    arguments = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    result = subprocess.run(
        arguments, env=environment, cwd=Path(__file__).parents[1], capture_output=True
    )
    assert result.returncode == 0, result.stdout.decode()


def test_mirrored_and_permuted_configurations_have_high_energy(alanine):
    evaluate, positions = create_backend(alanine).evaluate, alanine.starts
    energies = evaluate(positions)[0]
    assert (evaluate(-positions)[0] - energies).min() > 20 * KT
    assert (evaluate(positions[:, [4, 1, 2, 3, 0, 5, 6, 7]])[0] - energies).min() > 20 * KT


@pytest.mark.parametrize("length", [0.5, 2.97, 3.0, 3.04, 20.0])
def test_a_tabulated_harmonic_bond_is_exact_at_any_length(length):
    positions = [[-length, 0, 0], [0, 0, 0], [0, LENGTH, 0]]
    energy, forces = create_backend(create_harmonic_chain()).evaluate_frame(positions)
    assert energy == pytest.approx(STIFFNESS / 2 * (length - LENGTH) ** 2, abs=1e-6)
    assert forces[0, 0] == pytest.approx(STIFFNESS * (length - LENGTH), abs=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_non_finite_or_overflowing_positions_give_a_non_finite_energy(alanine, value, device):
    positions = alanine.starts[0].astype(float)
    positions[2, 1] = value
    assert not np.isfinite(create_backend(alanine, device).evaluate_frame(positions)[0])


@pytest.mark.parametrize("device", DEVICES)
def test_wrong_shapes_raise(alanine, device):
    backend = create_backend(alanine, device)
    with pytest.raises(InputError, match=r"\(7, 3\).*\(8, 3\)"):
        backend.evaluate_frame(np.zeros((7, 3)))
    with pytest.raises(InputError, match=r"`cells`.*\(3, 3, 3\).*\(2, 3, 3\)"):
        backend.evaluate(alanine.starts[:2], np.tile(30 * np.eye(3), (3, 1, 1)))


def test_a_pickled_backend_gives_the_same_forces(alanine):
    backend = create_backend(alanine)
    expected = backend.evaluate_frame(alanine.starts[0])[1]
    restored = pickle.loads(pickle.dumps(backend))
    np.testing.assert_array_equal(restored.evaluate_frame(alanine.starts[0])[1], expected)


def create_state_at_rest(model, replica_count):
    """Return a state without friction, noise or a speed limit."""
    positions = model.starts[:replica_count].astype(float)
    coefficients = np.broadcast_to([0, 0, np.inf], positions.shape).copy()
    coefficients[..., 0] = ACCELERATION / model.mapping.masses
    generators = np.random.default_rng(0).spawn(replica_count)
    return LangevinState(positions, np.zeros_like(positions), coefficients, 1.0, 1.0, 0, generators)


@pytest.mark.parametrize("device", DEVICES)
def test_integration_without_friction_is_the_leapfrog_scheme(alanine, device):
    backend, state = create_backend(alanine, device), create_state_at_rest(alanine, 30)
    trajectory, velocities = [state.positions.copy()], 0
    for _ in range(5):
        velocities += state.coefficients[..., :1] * backend.evaluate(trajectory[-1])[1]
        trajectory.append(trajectory[-1] + velocities)
    assert backend.integrate(state, 1).frames.shape == (0, 30, 8, 3)
    frames, failure = backend.integrate(state, 4, [2, 4])
    assert (state.step, failure) == (5, None)
    np.testing.assert_allclose(
        [*frames, state.positions], np.array(trajectory)[[2, 4, 5]], atol=1e-7
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_failure_returns_the_earlier_frames_and_leaves_the_state_unchanged(alanine, device):
    backend, state = create_backend(alanine, device), create_state_at_rest(alanine, 30)
    trajectory = backend.integrate(deepcopy(state), 4, [1, 2, 3, 4]).frames
    speeds = np.abs(np.diff(trajectory[:, 27, 5], axis=0)).max(1)  # in the steps 2, 3 and 4
    state.coefficients[27, 5, 2] = speeds[:2].mean()
    frames, failure = backend.integrate(state, 4, [1, 2, 3, 4])
    assert (failure.step, failure.replica, failure.beads) == (3, 27, (5,))
    np.testing.assert_allclose(frames, trajectory[:2], atol=1e-9)
    assert (state.step, state.velocities.any()) == (0, False)
    np.testing.assert_array_equal(state.positions, alanine.starts[:30])


def test_the_kernel_cache_detects_changes_in_other_directories(tmp_path):
    """The entry point inlines a kernel, which uses a constant from a third directory."""
    sources = {
        "values": "FACTOR = 2",
        "helpers": "from cgplugin.jit.compiler import inlined\n"
        "from package.values.module import FACTOR\n"
        "@inlined\ndef scale(x): return FACTOR * x",
        "entries": "from cgplugin.jit.compiler import entry_point\n"
        "from package.helpers.module import scale\n"
        "@entry_point\ndef apply(x): return scale(x)",
    }
    paths = {name: tmp_path / "package" / name / "module.py" for name in sources}
    for name, path in paths.items():
        path.parent.mkdir(parents=True)
        path.write_text(sources[name])
    code = f"""
import sys, pathlib
def run():
    for name in [name for name in sys.modules if name.startswith("package")]:
        del sys.modules[name]
    from package.entries.module import apply
    print(apply(5), sum(apply.stats.cache_hits.values()))
run()
run()
pathlib.Path({str(paths["helpers"])!r}).write_text({sources["helpers"] + " + 1"!r})
run()
pathlib.Path({str(paths["values"])!r}).write_text("FACTOR = 3")
run()
"""
    output = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, text=True)
    assert output.splitlines() == ["10 0", "10 1", "11 0", "16 0"]
