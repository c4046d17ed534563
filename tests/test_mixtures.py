"""Training on a mixture of two-bead and one-bead molecules whose potentials are known."""

from dataclasses import replace

import numpy as np
import pytest
from models import KT, create_chain_mapping, tabulate_harmonic
from training_support import skip_timestep_search  # noqa: F401

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.prior import INTERVAL_COUNT, Terms
from cgplugin.dynamics.boxes import minimize_clashes, with_molecules
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.pressure import compute_mean_pressure
from cgplugin.engine import create_backend
from cgplugin.numerics.geometry import compute_distances
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.reports.radial import RadialDistribution
from cgplugin.training.force_field import train
from cgplugin.training.settings import Settings
from cgplugin.units import BAR

pytestmark = pytest.mark.usefixtures("skip_timestep_search")

CELL = 14.0 * np.eye(3)
MAPPING = Mapping.concatenate([create_chain_mapping([14, 16]), create_chain_mapping([18])] * 13)
PAIRS = np.column_stack(np.triu_indices(3))
DEPTHS = (0.2, 0.5, 0.2, 1.7, 1.2, 0.6)  # kT, for each of `PAIRS`


def tabulate_pair(depth):
    def compute_energy(r):
        shape = 12 * np.exp(-4 * (r - 2.5)) - depth * np.exp(-((r - 3.8) ** 2))
        return KT * shape * np.cos(np.pi * r / 12) ** 2

    return tabulate_with_harmonic_extrapolation(compute_energy, 2, 6, INTERVAL_COUNT, (9, 0))


def sample_mixture(model, seed):
    frames = Replicas(model, np.repeat(model.starts[:1], 10, 0), seed=seed).sample(260e3, 500)
    frames = frames[20:].swapaxes(0, 1).reshape(-1, len(MAPPING), 3)
    cells, forces = np.tile(CELL, (len(frames), 1, 1)), create_backend(model).evaluate(frames)[1]
    return Dataset(MAPPING, 300.0, frames, forces, None, np.ones(len(frames)), cells=cells)


def compute_rdfs(data):
    """Return the six radial distribution functions in bins of 0.3 Å."""
    radial = RadialDistribution(MAPPING, MAPPING.type_names, 6.92)
    radial.add_frames(data.positions, data.cells, data.weights)
    return np.reshape(list(radial.compute_curves().values()), (6, -1, 6)).mean(2)


@pytest.fixture(scope="module")
def reference_data():
    sites = np.indices((3, 3, 3)).reshape(3, -1).T * 14 / 3
    start = sites[np.add.outer(2 * np.arange(13), [0, 0, 1]).ravel()]
    start[1::3] += 2 / np.sqrt(3)
    prior = {"bonds": Terms.from_tables(np.array(MAPPING.bonds), [tabulate_harmonic(2, 2)] * 13)}
    nonbonded = Terms.from_tables(PAIRS, list(map(tabulate_pair, DEPTHS)))
    model = ForceField(
        MAPPING, prior, None, 300.0, 10.0, start[None], nonbonded=nonbonded, cell=CELL
    )
    data = sample_mixture(minimize_clashes(model), 0)
    return replace(data, pressure=compute_mean_pressure(model, data.positions, data.cells) / BAR)


@pytest.mark.slow
@pytest.mark.parametrize("has_forces", [False, True])
def test_the_structure_and_pressure_of_a_mixture_are_recovered(
    reference_data, has_forces, tmp_path
):
    data = reference_data if has_forces else replace(reference_data, forces=None)
    model = train(data, tmp_path / "model", Settings(epochs=1, refine_rounds=8, cutoff=6.0))
    sample = sample_mixture(model, 1)
    expected = compute_rdfs(data)
    assert np.ptp(expected.max(1)) > 0.25  # the pairs differ by 5 times the tolerance
    assert np.abs(compute_rdfs(sample) - expected).max() < 0.05
    lengths, expected = (
        compute_distances(d.positions, np.array(MAPPING.bonds)) for d in (sample, data)
    )
    assert lengths.mean() == pytest.approx(expected.mean(), abs=0.01)
    assert lengths.std() == pytest.approx(expected.std(), rel=0.05)
    pressure = compute_mean_pressure(model, sample.positions, sample.cells) / BAR
    assert pressure == pytest.approx(data.pressure, rel=0.05)
    larger = with_molecules(model, 100)
    assert [species.beads.shape for species in larger.mapping.species] == [(50, 2), (50, 1)]
    assert np.isfinite(Replicas(larger, larger.starts).sample(2e3, 1e3)).all()
