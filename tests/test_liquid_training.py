"""Training in a periodic cell, on a liquid whose pair potential is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import KT, InterruptAt, create_chain_mapping
from training_support import skip_timestep_search  # noqa: F401

import cgplugin
from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.pair_search import FramePairSearch
from cgplugin.cg.prior import INTERVAL_COUNT, Terms
from cgplugin.dynamics import pressure
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.pressure import compute_mean_pressure
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.reports.radial import RadialDistribution
from cgplugin.training.conditions import resolve_conditions
from cgplugin.training.density_regularization import HighDensityPenalty
from cgplugin.training.force_field import train
from cgplugin.training.settings import Settings
from cgplugin.units import BAR

pytestmark = pytest.mark.usefixtures("skip_timestep_search")

CELL, MAPPING = 13.0 * np.eye(3), Mapping.concatenate([create_chain_mapping([18])] * 27)


def compute_pair_energy(r):
    shape = 12 * np.exp(-4 * (r - 2.5)) - np.exp(-((r - 3.8) ** 2))
    return KT * shape * np.cos(np.pi * r / 12) ** 2


def sample_liquid(model, seed):
    replicas = Replicas(model, np.repeat(model.starts[:1], 10, 0), seed=seed)
    frames = replicas.sample(160e3, 500)[20:].swapaxes(0, 1).reshape(-1, 27, 3)
    cells, forces = np.tile(CELL, (len(frames), 1, 1)), create_backend(model).evaluate(frames)[1]
    return Dataset(MAPPING, 300.0, frames, forces, None, np.ones(len(frames)), cells=cells)


def compute_rdf(data):
    radial = RadialDistribution(MAPPING, ["Ar"], 6.4)
    radial.add_frames(data.positions, data.cells, data.weights)
    return radial.compute_curves()["Ar – Ar"].reshape(-1, 4).mean(1)


@pytest.fixture(scope="module")
def reference_model():
    pairs = Terms.from_tables(
        np.array([[0, 0]]),
        [tabulate_with_harmonic_extrapolation(compute_pair_energy, 2, 6, INTERVAL_COUNT, (9, 0))],
    )
    grid = np.indices((3, 3, 3)).reshape(1, 3, -1).mT * 13 / 3
    return ForceField(
        MAPPING,
        {},
        None,
        300.0,
        20.0,
        grid,
        nonbonded=pairs,
        cell=CELL,
        has_intermolecular_terms=True,
    )


@pytest.fixture(scope="module")
def liquid_data(reference_model):
    return sample_liquid(reference_model, 0)


@pytest.mark.slow
def test_the_pair_potential_is_recovered_from_positions(liquid_data, tmp_path):
    """By Henderson's theorem, equal radial distributions mean equal pair potentials."""
    data = replace(liquid_data, forces=None, pressure=1.0)
    settings = Settings(refine_rounds=6, cutoff=6.0)
    with pytest.raises(InputError, match=r"13\.00 Å wide and cannot hold the cutoff.*`cutoff`"):
        train(data, tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "model", settings, progress=InterruptAt("Refinement", 0.3))
    train(data, tmp_path / "model", settings)
    model = cgplugin.load(tmp_path / "model")
    assert np.abs(compute_rdf(sample_liquid(model, 1)) - compute_rdf(data)).max() < 0.08
    for distance in (3.2, 3.8, 4.5, 5.2):
        energy = model.nonbonded.compute_energies(np.array([distance]))[0]
        assert energy == pytest.approx(compute_pair_energy(distance), abs=0.15 * KT)


@pytest.mark.slow
def test_forces_and_pressure_are_matched(reference_model, liquid_data, tmp_path):
    sample = liquid_data.subsample(500)
    expected = compute_mean_pressure(reference_model, sample.positions, sample.cells) / BAR
    settings = Settings(epochs=3, refine_rounds=0, cutoff=6.0, pressure=expected)
    model = train(liquid_data, tmp_path / "model", settings)
    losses = model.provenance["validation_loss"]
    assert losses["force_matched"] < 0.1 * losses["prior_alone"]
    model_data = sample_liquid(model, 1)
    assert np.abs(compute_rdf(model_data) - compute_rdf(liquid_data)).max() < 0.15
    assert abs(model.pressure_offset) < 0.2 * expected * BAR
    actual = compute_mean_pressure(model, model_data.positions, model_data.cells) / BAR
    assert actual == pytest.approx(expected, rel=0.05)


def test_the_pressure_comes_from_the_data_or_from_the_user(liquid_data):
    def resolve_pressure(requested, *recorded):
        datasets = [replace(liquid_data, pressure=value) for value in recorded]
        return resolve_conditions(Settings(pressure=requested), datasets, {}).pressure

    assert resolve_pressure(None, 500.0) == resolve_pressure(500.0, None) == 500.0
    assert resolve_pressure(None, 0.0) == 0.0
    assert resolve_pressure(1.0, 1.01325, None) == 1.0
    for arguments, message in {
        (None, None): "does not state its pressure.*`pressure=1`",
        (None, 1.0, None): "does not state its pressure",
        (1.0, 500.0): "`pressure` is 1 bar, but the reference was sampled at 500 bar",
        (None, 1.0, 500.0): r"differ in pressure \(1 and 500 bar\)",
    }.items():
        with pytest.raises(InputError, match=message):
            resolve_pressure(*arguments)
    dilute = replace(liquid_data, cells=3 * liquid_data.cells)
    assert resolve_conditions(Settings(), [dilute], {}).pressure is None


def test_a_liquid_is_trained_at_the_pressure_of_its_data(liquid_data, monkeypatch, tmp_path):
    monkeypatch.setattr(pressure, "_SAMPLED_BEADS", 10_000)
    data, settings = liquid_data.subsample(100), Settings(epochs=1, refine_rounds=1, cutoff=6.0)
    with pytest.raises(InputError, match="does not state its pressure"):
        train(data, tmp_path / "model", settings)
    model = train(replace(data, pressure=500.0), tmp_path / "model", settings)
    assert model.provenance["pressure"] == 500.0
    assert model.provenance["densities"] == [pytest.approx(27 * 39.95 * 1.66054 / 13**3, rel=1e-3)]


def test_a_checkpoint_whose_pressure_is_null_resumes_at_1_bar(liquid_data, monkeypatch, tmp_path):
    monkeypatch.setattr(pressure, "_SAMPLED_BEADS", 10_000)
    data, settings = liquid_data.subsample(100), Settings(epochs=2, refine_rounds=0, cutoff=6.0)
    output, interrupt = tmp_path / "model", InterruptAt("Force matching", 0.6)
    with pytest.raises(KeyboardInterrupt):
        train(data, output, replace(settings, pressure=1.0), progress=interrupt)
    path = tmp_path / "model.checkpoints" / "matching.checkpoint"
    checkpoint = modelfile.read_contents(path, "training checkpoint")
    checkpoint.manifest["job"]["pressure"] = None
    modelfile.write_contents(path, checkpoint)
    for _ in ("checkpoint", "finished model"):
        with pytest.raises(InputError, match="pressure"):
            train(data, output, replace(settings, pressure=2.0), resume=True)
        assert train(data, output, settings, resume=True).provenance["pressure"] == 1.0


def test_only_a_network_that_favors_high_density_is_penalized(reference_model, liquid_data):
    dilute_model = replace(reference_model, cell=1.4 * CELL, starts=1.4 * liquid_data.positions[:1])

    def compute_penalty(sign):
        def compute_energies(positions, cells):
            pairs = next(FramePairSearch(MAPPING, 6.0)(positions.numpy(), cells))
            return (
                sign * torch.tensor(np.bincount([*pairs.first, *pairs.second], minlength=27))[None]
            )

        data_energies = compute_energies(torch.tensor(dilute_model.starts), dilute_model.cell[None])
        return HighDensityPenalty(dilute_model)(compute_energies, data_energies, -1)

    assert compute_penalty(1.0) < 0.05 * compute_penalty(-1.0)


@pytest.mark.slow
def test_bundled_water_forms_no_dense_clusters_at_600_kelvin():
    water = cgplugin.load("water")
    frames = Replicas(water, water.starts[:2], timestep=6, temperature=600).sample(12e3, 200)
    frames = frames.reshape(-1, 512, 3)
    for pairs in FramePairSearch(water.mapping, 2.8)(
        frames, np.tile(water.cell, (len(frames), 1, 1))
    ):
        assert np.bincount([*pairs.first, *pairs.second]).max() < 8
