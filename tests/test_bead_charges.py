"""Multipoles on beads, and the screened term in every backend and adapter."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from engines import evaluate_system
from hypothesis import given
from hypothesis import strategies as st
from models import create_chain_mapping
from training_support import skip_timestep_search  # noqa: F401

import cgplugin
from cgplugin.ase import CGCalculator, bead_atoms
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.model import Energy, NetworkEnergy, compute_energies_and_forces
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.electrostatics.beads import bead_multipoles
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.io.pdb import read_pdb
from cgplugin.openmm import create_system
from cgplugin.openmm.torch_energies import BeadEnergy
from cgplugin.training.force_field import train
from cgplugin.training.force_matching import MatchingObjective
from cgplugin.training.settings import Settings, Solvent
from cgplugin.units import KJ_PER_MOL

FORMAT_2 = Path(__file__).parent / "format-2"


@pytest.fixture(scope="module")
def atom_multipoles(alanine_pdb, predictor):
    structure = read_pdb(alanine_pdb)
    return predictor.predict(Atoms(structure.molecule.numbers, structure.positions))


@pytest.fixture(scope="module")
def charged_model(alanine):
    return replace(alanine, electrostatics=ScreenedCoulomb(np.linspace(-1, 1, 8), 4.0, 0.02))


@given(atom_beads=st.lists(st.integers(-1, 4), min_size=20, max_size=20))
def test_any_mapping_preserves_the_molecular_moments(alanine, atom_multipoles, atom_beads):
    atom_beads = np.array([0, *atom_beads, 1])  # atoms of −1 are in no bead
    groups = [np.flatnonzero(atom_beads == bead) for bead in np.unique(atom_beads[atom_beads >= 0])]
    mapping = Mapping.from_groups(alanine.mapping.molecule, groups, "A" * len(groups))
    beads = bead_multipoles(mapping, atom_multipoles)
    for order in range(4):
        np.testing.assert_allclose(
            beads.molecular_moment(order), atom_multipoles.molecular_moment(order), atol=1e-9
        )


def test_bead_multipoles_reproduce_the_atomic_potential(alanine, atom_multipoles, predictor):
    beads = bead_multipoles(alanine.mapping, atom_multipoles)
    points = atom_multipoles.positions.mean(axis=0) + 14 * np.vstack([np.eye(3), -np.eye(3)])
    np.testing.assert_allclose(
        beads.potential(points), atom_multipoles.potential(points), atol=1e-4
    )
    np.testing.assert_allclose(
        beads.charges[0], atom_multipoles.charges[list(alanine.mapping.groups[0])].sum()
    )
    with pytest.raises(InputError, match="mapping's 22 atoms"):
        bead_multipoles(alanine.mapping, predictor.predict("CC(=O)NC(C)C(=O)NC"))


def test_the_energy_matches_debye_huckel_theory():
    start = np.array([[[0, 0, 0], [3, 0, 0], [3, 3, 0], [0, 9.0, 0]]])
    term = ScreenedCoulomb(np.array([1, 5, 5, -0.5]), 78.4, 0.1)
    model = ForceField(
        create_chain_mapping([6] * 4), {}, None, 298.15, 1.0, start, electrostatics=term
    )
    debye_length = 3.04 / np.sqrt(0.1)  # the textbook value for water at 25 °C
    expected = -0.5 * 14.3996 / 78.4 * np.exp(-9 / debye_length) / 9
    assert create_backend(model).evaluate_frame(start[0])[0] == pytest.approx(expected, rel=1e-3)


def test_torch_the_engine_ase_and_openmm_agree(alanine, charged_model):
    frames = charged_model.starts[:30].astype(float)
    energies, forces = compute_energies_and_forces(Energy(charged_model), torch.tensor(frames))
    actual = create_backend(charged_model).evaluate(frames)
    np.testing.assert_allclose(actual[0], energies, atol=1e-4)
    np.testing.assert_allclose(actual[1], forces, atol=1e-3)
    assert np.abs(actual[1] - create_backend(alanine).evaluate(frames)[1]).max() > 0.05
    np.testing.assert_allclose(
        CGCalculator(charged_model).get_forces(bead_atoms(charged_model)), actual[1][0], atol=1e-6
    )
    np.testing.assert_allclose(
        evaluate_system(create_system(charged_model), frames[0])[1], actual[1][0], atol=1e-5
    )


def test_the_term_is_in_the_torchforce_module(charged_model):
    start = charged_model.starts[0].astype(float)
    energy = BeadEnergy(charged_model)(torch.tensor(start / 10)).item() * KJ_PER_MOL
    assert energy == pytest.approx(create_backend(charged_model).evaluate_frame(start)[0], abs=1e-4)


def test_the_matching_residuals_exclude_the_electrostatic_forces(alanine, charged_model, data):
    data = data.subsample(20)
    network = NetworkEnergy.from_network(alanine.mapping, alanine.network)
    neutral_residuals, charged_residuals = (
        MatchingObjective(network, model, data, 0.1).forces for model in (alanine, charged_model)
    )
    term = create_backend(replace(charged_model, prior={}, network=None)).evaluate(data.positions)[
        1
    ]
    np.testing.assert_allclose(neutral_residuals - charged_residuals, term, atol=1e-5)


@pytest.mark.usefixtures("skip_timestep_search")
def test_the_salt_comes_from_the_data_or_from_the_user(charged_model, data, tmp_path):
    data = replace(data.subsample(200), charges=charged_model.electrostatics.charges)

    def train_with_salt(recorded, requested):
        settings = Settings(epochs=1, refine_rounds=0, electrostatics=Solvent(4.0, requested))
        dataset = replace(data, ionic_strength=recorded)
        return train(dataset, tmp_path / "model", settings, overwrite=True)

    with pytest.raises(InputError, match=r"does not state its salt.*`ionic_strength=0`"):
        train_with_salt(None, None)
    from_data, from_user = train_with_salt(0.0, None), train_with_salt(None, 0.5)
    assert from_data.electrostatics.ionic_strength == 0.0
    assert from_user.electrostatics.ionic_strength == 0.5
    # A network that was fitted at the requested salt would cancel the change of salt.
    transferred = train_with_salt(0.0, 0.5)
    assert transferred.electrostatics.ionic_strength == 0.5
    weights = [
        m.network.weights["readout.outnet.1.weight"] for m in (transferred, from_data, from_user)
    ]
    assert np.array_equal(weights[0], weights[1]) and not np.array_equal(weights[0], weights[2])


@pytest.mark.usefixtures("skip_timestep_search")
def test_charges_pass_through_map_train_and_run(cli, reference, data_path):
    sources = f"{reference.path.with_name('topology.pdb')} {reference.path}"
    assert cli(f"map {sources} --electrostatics -o data")[0] == 0
    charges = Dataset.load("data").charges
    assert abs(charges.sum()) < 1e-9 and charges[1] > 0 > charges[2]  # CO and NH
    options = "--electrostatics --ionic-strength 0.05 --epochs 1 --refine-rounds 0"
    status, stdout, _ = cli(f"train data {options} -o model")
    assert status == 0 and "0.05 mol/L" in stdout
    np.testing.assert_array_equal(cgplugin.load("model").electrostatics.charges, charges)
    assert cli("run model --time 2ps --replicas 2 -o run")[0] == 0
    for command, cause in {
        f"train {data_path} --electrostatics -o other": "map it again",
        "train data --permittivity 4 -o other": "require --electrostatics",
        "train data --electrostatics --permittivity 0 -o other": "1 or more",
        "build alanine-dipeptide --beads heavy --electrostatics --charge 1": "odd number",
    }.items():
        assert cause in cli(command)[2]


def test_files_of_format_2_still_open():
    model = cgplugin.load(FORMAT_2 / "model.safetensors")
    data = Dataset.load(FORMAT_2 / "data.safetensors")
    expected = json.loads((FORMAT_2 / "expected.json").read_text())
    assert create_backend(model).evaluate_frame(data.positions[0])[0] == pytest.approx(
        expected["energy"], abs=1e-4
    )
    assert data.charges.tolist() == model.electrostatics.charges.tolist() == expected["charges"]
