"""Priors, force matching and refinement, on systems with known solutions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models import (
    KT,
    LENGTH,
    STIFFNESS,
    InterruptAt,
    add_random_network,
    compute_bond_temperature,
    create_chain_mapping,
    create_harmonic_chain,
    create_peptide,
    sample_dataset,
)
from training_support import skip_timestep_search  # noqa: F401

from cgplugin.cg.model import NetworkEnergy, compute_energies_and_forces
from cgplugin.cg.pair_search import FramePairSearch
from cgplugin.cg.prior import Terms
from cgplugin.engine import create_backend
from cgplugin.errors import InputError, OutputExistsError
from cgplugin.nn import schnet
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.statistics import (
    compute_angle_histogram,
    compute_js_divergence,
    resample_indices,
)
from cgplugin.training.force_field import train
from cgplugin.training.force_matching import compute_matching_loss
from cgplugin.training.loop import Schedule, run_training_loop
from cgplugin.training.priors.bonded import fit_prior
from cgplugin.training.priors.scales import scale_prior
from cgplugin.training.settings import Settings


def test_boltzmann_inversion_recovers_a_harmonic_bond_from_biased_frames():
    model = replace(create_harmonic_chain(), temperature=600.0)
    data = sample_dataset(model, 100e3)
    data = replace(data, weights=np.exp(-data.energies / KT / 2))
    backend = create_backend(replace(model, prior={"bonds": fit_prior(data)["bonds"]}))
    for extension in (-1.0, 0.1, 2.0):
        forces = backend.evaluate_frame([[-LENGTH - extension, 0, 0], [0, 0, 0], [0, LENGTH, 0]])[1]
        assert forces[0, 0] == pytest.approx(STIFFNESS * extension, rel=0.05)


def test_priors_of_alanine_dipeptide(data):
    prior = fit_prior(data)
    assert prior["torsions"].beads.tolist() == [[1, 2, 3, 5], [2, 3, 5, 6]]
    assert prior["stiff_dihedrals"].beads.tolist() == [[0, 1, 2, 3], [3, 5, 6, 7]]
    assert [sorted(beads) for beads in prior["impropers"].beads.tolist()] == [[2, 3, 4, 5]]
    assert [len(prior[role]) for role in ("bonds", "angles")] == [7, 7]
    pairs = next(FramePairSearch(data.mapping, 99.0)(data.positions[:1], None))
    assert pairs.is_nonbonded.sum() == 14


def test_duplicated_bond_terms_are_scaled_by_one_half():
    model = create_harmonic_chain()
    bonds = model.prior["bonds"]
    duplicates = Terms.from_tables(
        np.tile(bonds.beads, (2, 1)), [(bonds.coefficients[0], bonds.ranges[0])] * 4
    )
    empty = replace(
        duplicates, beads=duplicates.beads[:0], table_indices=duplicates.table_indices[:0]
    )
    duplicated_model = replace(
        model, prior={"bonds": duplicates, "angles": empty, "stiff_dihedrals": empty}
    )
    data = sample_dataset(model, 10e3)
    forces = create_backend(scale_prior(duplicated_model, data)).evaluate(data.positions)[1]
    np.testing.assert_allclose(forces, data.forces, atol=5e-3)


def test_the_matching_loss_ignores_the_mean_energy_error():
    energy_errors, force_errors = torch.tensor([11.0, 9.0]), torch.full((2, 5, 3), 2.0)
    assert compute_matching_loss(energy_errors, force_errors, 0.1) == pytest.approx(
        0.1 * 1 + 0.9 * 12
    )


def test_validation_frames_are_contiguous_blocks(data):
    indexed_data = replace(data, energies=np.arange(len(data)))
    training, validation = (part.energies for part in indexed_data.split())
    assert sorted([*training, *validation]) == list(range(len(data)))
    assert len(validation) == len(data) // 10
    assert np.sum(np.diff(validation) > 1) == 4


class QuadraticObjective(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return (self.value - 10) ** 2


def test_training_stops_early_and_keeps_the_best_weights():
    model = QuadraticObjective()
    schedule = Schedule(epochs=100, batch_size=1, learning_rate=0.05, patience=3)
    history = run_training_loop(
        model, np.arange(2), lambda: abs(model.value.item() - 1), schedule, task=""
    )
    assert len(history) < 25
    assert model.value.item() == pytest.approx(1, abs=0.06)


@pytest.mark.slow
def test_refinement_reduces_js_divergence_with_biased_forces(alanine, tmp_path):
    """The positions are the bundled model's and the forces only its prior's."""
    data = sample_dataset(alanine, 80e3)
    data = replace(
        data, forces=create_backend(alanine.without_network()).evaluate(data.positions)[1]
    )

    def compute_divergence(round_count):
        model = train(
            data, tmp_path / f"{round_count}", Settings(epochs=1, refine_rounds=round_count)
        )
        beads = model.mapping.backbone_dihedrals()["ALA2"]
        frames = sample_dataset(model, 60e3, seed=1).positions, data.positions
        return compute_js_divergence(
            *(compute_angle_histogram(compute_dihedrals(x, beads), None, 18) for x in frames)
        )

    assert compute_divergence(6) < 0.02 < compute_divergence(0) / 2


@pytest.mark.slow
def test_a_trained_harmonic_chain_satisfies_equipartition(tmp_path):
    data = sample_dataset(create_harmonic_chain(), 30e3)
    model = train(data, tmp_path / "model", Settings(epochs=2, refine_rounds=1))
    temperature = compute_bond_temperature(sample_dataset(model, 60e3).positions)
    assert temperature == pytest.approx(300, rel=0.08)


@pytest.mark.usefixtures("skip_timestep_search")
def test_interrupted_training_resumes_to_the_same_model(tmp_path):
    reference_model = add_random_network(
        create_peptide("ALA GLY ALA ALA"), Architecture(8, 1, 8, 7.0)
    )
    data, settings = sample_dataset(reference_model, 8e3), Settings(epochs=4, refine_rounds=2)
    state = torch.random.get_rng_state()
    uninterrupted = train(data, tmp_path / "uninterrupted", settings)
    assert torch.equal(state, torch.random.get_rng_state())
    losses = uninterrupted.provenance["validation_loss"]
    assert losses["force_matched"] < losses["prior_alone"] < losses["zero_force"]

    path = tmp_path / "interrupted"
    for interrupt in (InterruptAt("Force matching", 0.6), InterruptAt("Refinement", 0.1)):
        with pytest.raises(KeyboardInterrupt):
            train(data, path, settings, progress=interrupt)
        with pytest.raises(InputError, match="another seed"):
            train(data, path, replace(settings, seed=1))
    train(data, path, settings, progress=InterruptAt("Force matching", -1))
    assert path.read_bytes() == (tmp_path / "uninterrupted").read_bytes()
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["interrupted", "uninterrupted"]
    with pytest.raises(OutputExistsError):
        train(data, path, settings)


def test_js_divergence_and_resampling_match_analytic_values():
    assert compute_js_divergence(np.array([3, 0]), np.array([0, 5])) == pytest.approx(np.log(2))
    assert compute_js_divergence(np.array([1, 2]), np.array([2, 4])) == pytest.approx(0)
    indices = resample_indices(np.array([1.0, 0.0, 3.0]), 400, np.random.default_rng(0))
    assert np.bincount(indices).tolist() == [100, 0, 300]


@pytest.mark.parametrize("bead_count", [8, 30])
def test_fused_and_interpolated_gradients_match_plain_torch(monkeypatch, bead_count):
    network = NetworkEnergy(
        create_chain_mapping([6] * bead_count), Architecture(96, 2, 8, 5.0)
    ).double()
    # At least 1 Å apart, as atoms are. The interpolation is least exact near a distance of 0.
    grid = 2 * torch.tensor(np.indices((3, 3, 4)).reshape(3, -1).T[:bead_count]).double()
    positions = grid + torch.rand(3, bead_count, 3, generator=torch.Generator().manual_seed(0))

    def compute_gradients():
        energies, forces = compute_energies_and_forces(network, positions, differentiable=True)
        loss = energies.square().sum() + forces.square().sum()
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, network.parameters())])

    fused = compute_gradients()
    network.representation.interpolates_filters = True
    interpolated = compute_gradients()
    network.representation.interpolates_filters = False
    monkeypatch.setattr(schnet.Interaction, "compute_messages", staticmethod(schnet.sum_messages))
    plain = compute_gradients()
    assert (fused - plain).norm() < 1e-10 * plain.norm()
    assert 0 < (interpolated - plain).norm() < 1e-4 * plain.norm()
