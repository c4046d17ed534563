"""Parallel tempering and its weights, on a double well whose populations are integrals."""

import numpy as np
import pytest
from models import KT, InterruptAt, create_chain_mapping

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.prior import INTERVAL_COUNT, Terms
from cgplugin.dynamics.run import open_run, run_dynamics
from cgplugin.dynamics.tempering import ReplicaExchange, compute_mbar_weights
from cgplugin.errors import InputError, UnstableError
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation


def compute_double_well(r):
    return KT * (14 * ((r - 4) ** 2 - 1) ** 2 + 1.2 * r)


@pytest.fixture(scope="module")
def dimer():
    table = tabulate_with_harmonic_extrapolation(
        compute_double_well, 2.3, 5.7, INTERVAL_COUNT, (10, 10)
    )
    prior = {"bonds": Terms.from_tables(np.array([[0, 1]]), [table])}
    starts = np.array([[[0, 0, 0], [5.0, 0, 0]]])
    return ForceField(create_chain_mapping([6, 6]), prior, None, 300.0, 8.0, starts)


def read_bond_lengths(run):
    replicas = range(len(run.trajectory_paths))
    frames = [np.concatenate(list(run.chunks(replica))) for replica in replicas]
    return np.linalg.norm(np.diff(frames, axis=2), axis=-1)[..., 0]


@pytest.mark.slow
def test_tempering_crosses_a_barrier_and_its_weights_give_the_target_ensemble(dimer, tmp_path):
    r = np.linspace(2, 6, 4001)
    density = r**2 * np.exp(-compute_double_well(r) / KT)
    expected = density[r > 4].sum() / density.sum()
    options = {"time": 600e3, "seed": 0, "friction": 0.005}
    assert (read_bond_lengths(run_dynamics(dimer, tmp_path / "plain", **options)) > 4).mean() > 0.95
    run = run_dynamics(dimer, tmp_path / "tempered", tempering=1500, **options)
    is_extended = read_bond_lengths(run)[:, 100:] > 4
    weights = np.load(tmp_path / "tempered" / "tempering-weights.npy")[:, 100:]
    assert np.average(is_extended, weights=weights) == pytest.approx(expected, abs=0.02)
    assert is_extended[:: len(run.temperatures)].mean() == pytest.approx(expected, abs=0.03)
    assert is_extended.mean() > expected + 0.1
    assert np.divide(*open_run(tmp_path / "tempered").swap_counts).min() > 0.3


def test_mbar_weights_give_the_mean_of_gamma_distributed_energies():
    """Ten harmonic modes have the mean energy 5 kT, also at a temperature that was not sampled."""
    kts = np.array([1.0, 1.4, 2.0])
    energies = np.random.default_rng(0).gamma(5, kts[:, None], (3, 20_000)) - 1e4
    mean_energy = (compute_mbar_weights(energies, kts, 1.2) * energies).sum()
    assert mean_energy + 1e4 == pytest.approx(6, rel=0.005)


def test_a_tempered_run_resumes_exactly(alanine, tmp_path):
    options = {"time": 9e3, "tempering": 500, "rungs": 3, "replicas": 6, "seed": 0}
    expected = run_dynamics(alanine, tmp_path / "a", threads=1, **options)
    with pytest.raises(KeyboardInterrupt):
        run_dynamics(alanine, tmp_path / "b", progress=InterruptAt("Dynamics", 0.1), **options)
    resumed = run_dynamics(alanine, tmp_path / "b", resume=True)
    for paths in zip(expected.trajectory_paths, resumed.trajectory_paths, strict=True):
        assert paths[0].read_bytes() == paths[1].read_bytes()
    assert expected.swap_counts == resumed.swap_counts


def test_an_instability_after_a_swap_writes_no_checkpoint(dimer, tmp_path, monkeypatch):
    def corrupt_velocities(self, attempt):
        self.velocities[:] = 1e3

    monkeypatch.setattr(ReplicaExchange, "_attempt_swaps", corrupt_velocities)
    with pytest.raises(UnstableError, match="at step 101"):
        run_dynamics(dimer, tmp_path, time=8e3, save_every=8, tempering=400, seed=0)
    assert open_run(tmp_path).time < 100 * dimer.timestep


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 400}, "far from the training temperature of 300 K"),
        ({"tempering": 250}, "above the run's temperature of 300 K; got 250 K"),
        ({"tempering": 500, "rungs": 3, "replicas": 4}, "multiple of 3"),
        ({"rungs": 3}, "only with `tempering`"),
    ],
)
def test_invalid_temperature_options_raise(alanine, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_dynamics(alanine, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
