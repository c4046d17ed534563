"""One force field for several molecules, and training without forces."""

from dataclasses import replace

import mdtraj
import numpy as np
import pytest
from models import KT, create_peptide, sample_dataset
from training_support import patch_timestep_search, skip_timestep_search  # noqa: F401

from cgplugin.cg.mapping import Mapping
from cgplugin.cg.prior import INTERVAL_COUNT, Terms
from cgplugin.cg.transfer import transfer_force_field
from cgplugin.dynamics.langevin import Replicas
from cgplugin.errors import InputError
from cgplugin.io.pdb import create_atom_topology, read_pdb, write_pdb
from cgplugin.numerics import geometry
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.numerics.statistics import compute_angle_histogram, compute_js_divergence
from cgplugin.reports.summary import describe_force_field
from cgplugin.training.force_field import train
from cgplugin.training.settings import Settings
from cgplugin.workflows.structures import for_structure

pytestmark = pytest.mark.usefixtures("skip_timestep_search")


def build_attractive_peptide(sequence):
    """Valines attract each other, which only the network can learn."""
    model = create_peptide(sequence)
    valines = [bead for bead, name in enumerate(model.mapping.types) if name == "VAL"]
    if len(valines) != 2:
        return model
    well = tabulate_with_harmonic_extrapolation(
        lambda r: -3 * KT * np.exp(-((r - 6) ** 2) / 2), 1, 11, INTERVAL_COUNT, (0, 0)
    )
    attraction = Terms.from_tables(np.array([valines]), [well])
    return replace(model, prior=model.prior | {"attraction": attraction})


def sample_equilibrated(model):
    """Start from the end of a first run, since the planar initial structure relaxes slowly."""
    starts = Replicas(model, np.repeat(model.starts[:1], 200, 0), seed=1).sample(20e3, 20e3)[-1]
    return sample_dataset(replace(model, starts=starts), 12e3)


def train_shared_model(path, settings):
    sequences = "VAL GLY ALA ALA GLY ALA VAL", "ALA GLY VAL ALA", "VAL ALA GLY GLY ALA ALA VAL"
    datasets = [sample_equilibrated(build_attractive_peptide(sequence)) for sequence in sequences]
    datasets[1] = replace(datasets[1], forces=None)
    with patch_timestep_search():
        train(datasets, path, settings)
    return path


@pytest.fixture(scope="module")
def shared_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("shared") / "model"
    return train_shared_model(path, Settings(epochs=1, refine_rounds=0))


def write_chain(path, sequence):
    reference_model = build_attractive_peptide(sequence)
    write_pdb(
        path,
        create_atom_topology(replace(reference_model.mapping.molecule, bonds=())),
        reference_model.starts[0],
    )
    return reference_model


@pytest.mark.slow
def test_a_shared_force_field_transfers_to_a_new_sequence(tmp_path):
    shared_model = train_shared_model(tmp_path / "model", Settings(epochs=30, refine_rounds=1))
    reference_model = write_chain(tmp_path / "new.pdb", "VAL ALA ALA GLY ALA GLY GLY VAL")
    model = for_structure(shared_model, tmp_path / "new.pdb")
    assert model.mapping.types == reference_model.mapping.types
    sampled, expected = (sample_equilibrated(m).positions for m in (model, reference_model))
    angles, torsions = (
        reference_model.prior["angles"].beads,
        reference_model.prior["torsions"].beads,
    )
    cosines = [
        geometry.compute_angle_cosines(frames, angles).mean(0) for frames in (sampled, expected)
    ]
    np.testing.assert_allclose(*cosines, atol=0.03)
    sines = [
        np.sin(geometry.compute_dihedrals(frames, torsions)).mean()
        for frames in (sampled, expected)
    ]
    assert sines[0] == pytest.approx(sines[1], abs=0.08)
    # The probability that the valines are in contact has a standard error of about 0.015.
    actual, target, without_network = (
        np.mean(geometry.compute_distances(frames, np.array([[0, 7]])) < 7.5)
        for frames in (sampled, expected, sample_equilibrated(model.without_network()).positions)
    )
    assert abs(actual - target) < 0.1 < abs(without_network - target)


def test_a_new_sequence_from_the_command_line_resumes(cli, shared_model, tmp_path):
    write_chain(tmp_path / "new.pdb", "GLY VAL ALA ALA GLY GLY")
    assert cli(f"run {shared_model} --structure new.pdb --time 2ps --replicas 2 -o run")[0] == 0
    initial_frames = mdtraj.load("run/replica-001.dcd", top="run/topology.pdb").xyz
    assert cli(f"run {shared_model} --time 3ps --resume -o run")[0] == 0
    resumed = mdtraj.load("run/replica-001.dcd", top="run/topology.pdb").xyz
    assert resumed.shape == (3, 6, 3)
    np.testing.assert_array_equal(resumed[:2], initial_frames)
    assert "from 3 data sets" in cli(f"info {shared_model}")[1]


def test_errors_name_missing_types_molecules_and_chirality(
    shared_model, alanine, alanine_pdb, tmp_path
):
    write_chain(tmp_path / "new.pdb", "ALA VAL ALA GLY")
    (tmp_path / "new.pdb").write_text((tmp_path / "new.pdb").read_text().replace("VAL", "TRP"))
    with pytest.raises(InputError, match="no bead type TRP, only VAL, GLY, ALA"):
        for_structure(shared_model, tmp_path / "new.pdb")
    two_bead_mapping = Mapping.from_groups(alanine.mapping.molecule, [[0], [4]], ["CH3", "CO"])
    with pytest.raises(InputError, match="trained on several data sets"):
        transfer_force_field(alanine, two_bead_mapping, np.zeros((1, 2, 3)), None)
    structure = read_pdb(alanine_pdb)
    expected = alanine.mapping.position_matrix() @ structure.positions
    np.testing.assert_allclose(for_structure(alanine, alanine_pdb).starts[0], expected, atol=0.1)
    write_pdb(tmp_path / "d.pdb", structure.topology, -structure.positions)
    with pytest.raises(InputError, match="ALA2:CA is the mirror image"):
        for_structure(alanine, tmp_path / "d.pdb")


def test_incompatible_data_sets_are_rejected(data, tmp_path):
    with pytest.raises(InputError, match="differ in temperature"):
        train([data, replace(data, temperature=310.0)], tmp_path / "model")
    with pytest.raises(InputError, match="refinement alone"):
        train(replace(data, forces=None), tmp_path / "model", Settings(refine_rounds=0))


@pytest.mark.slow
def test_refinement_without_forces_learns_coupled_torsions(tmp_path):
    """The ends of a chain attract, which couples its two torsions."""
    base_model = create_peptide("ALA ALA ALA ALA ALA")
    attraction = tabulate_with_harmonic_extrapolation(
        lambda r: -3 * KT * np.exp(-((r - 5) ** 2) / 2), 1, 9, INTERVAL_COUNT, (1, 0)
    )
    reference_model = replace(
        base_model,
        prior=base_model.prior | {"ends": Terms.from_tables(np.array([[0, 4]]), [attraction])},
    )
    data = replace(sample_dataset(reference_model, 25e3), forces=None, energies=None)
    model = train(data, tmp_path / "model", Settings(refine_rounds=8))
    assert "relative entropy alone" in describe_force_field(model)["Training"]

    def compute_divergence(force_field):
        frames = sample_dataset(force_field, 25e3, seed=1).positions, data.positions
        angles = (
            geometry.compute_dihedrals(x, reference_model.prior["torsions"].beads) for x in frames
        )
        return compute_js_divergence(*(compute_angle_histogram(x, None, 10) for x in angles))

    assert compute_divergence(model) < 0.008 < compute_divergence(model.without_network()) / 2
