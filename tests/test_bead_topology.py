"""A run's topology files, as other programs and cgplugin itself read them."""

import shutil
from dataclasses import replace
from pathlib import Path

import ase.io
import mdtraj
import numpy as np
import pytest
from models import create_chain_mapping, create_peptide
from openmm import app

import cgplugin
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.dynamics.run import open_run, run_dynamics
from cgplugin.errors import InputError
from cgplugin.io.bead_labels import label_beads
from cgplugin.io.bead_topology import (
    create_bead_topology,
    find_bead_types,
    match_bead_pdb,
    read_bead_topology,
    write_bead_files,
)
from cgplugin.io.formats.binary import import_mdanalysis
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.reports.shape import compute_gyration_radii
from cgplugin.workflows.mapping import map_trajectories
from cgplugin.workflows.structures import for_structure

STORED_RUNS = Path(__file__).parent / "format-3"
pytestmark = pytest.mark.filterwarnings("ignore:::MDAnalysis")


@pytest.fixture(scope="module")
def run(alanine, tmp_path_factory):
    return run_dynamics(alanine, tmp_path_factory.mktemp("run"), time=5e3, replicas=1, seed=0)


def with_atom_fields(mapping, **fields):
    return replace(mapping, molecule=replace(mapping.molecule, **fields))


def write_files(directory, mapping, cell=None):
    positions = np.random.default_rng(0).uniform(0, 60, (len(mapping), 3))
    write_bead_files(directory / "beads.pdb", mapping, positions, cell)
    return directory / "beads.pdb", directory / "beads.psf"


def read_openmm_topology(path):
    return app.PDBFile(str(path)).topology


def list_bonds(topology):
    bonds = topology.bonds() if callable(topology.bonds) else topology.bonds
    return sorted({tuple(sorted((first.index, second.index))) for first, second in bonds})


def test_mdanalysis_selects_the_protein_and_has_the_masses(run):
    mapping, (frames,) = run.force_field.mapping, run.chunks(0)
    expected = compute_gyration_radii(frames, mapping.masses)[0]
    for name, tolerance in (("topology.psf", 1e-6), ("topology.pdb", 0.1)):  # PDB has no masses
        universe = import_mdanalysis().Universe(run.directory / name, run.trajectory_paths[0])
        assert len(universe.select_atoms("protein")) == 8
        assert universe.select_atoms("name CA").indices.tolist() == [3]
        assert universe.residues.resnames.tolist() == ["ACE", "ALA", "NME"]
        assert universe.residues.resids.tolist() == [1, 2, 3]
        assert sorted(map(tuple, universe.bonds.indices.tolist())) == list(mapping.bonds)
        assert universe.atoms.radius_of_gyration() == pytest.approx(expected, rel=tolerance)


def test_mdtraj_finds_the_backbone_and_ase_the_elements(run):
    mapping, (frames,) = run.force_field.mapping, run.chunks(0)
    expected = compute_dihedrals(frames, mapping.backbone_dihedrals()["ALA2"])[:, :1]
    for name in ("topology.pdb", "topology.psf"):
        trajectory = mdtraj.load(run.trajectory_paths[0], top=run.directory / name)
        np.testing.assert_allclose(mdtraj.compute_phi(trajectory)[1], expected, atol=1e-4)
        assert list_bonds(trajectory.topology) == list(mapping.bonds)
    assert "".join(ase.io.read(run.directory / "topology.pdb").symbols) == "CCNCCCNC"


def test_chains_and_residue_numbers_are_kept_and_chains_are_not_bonded(alanine, tmp_path):
    residues = alanine.mapping.molecule.residues
    chains = [
        with_atom_fields(
            alanine.mapping,
            chain_ids=(chain_id,) * 22,
            residue_numbers=tuple(start + residue for residue in residues),
        )
        for chain_id, start in (("H", 35), ("PROB", -1))
    ]
    mapping = Mapping.concatenate(chains)
    for path, second_id in zip(write_files(tmp_path, mapping), ("A", "PROB"), strict=True):
        atoms = import_mdanalysis().Universe(path).select_atoms("name CA")
        assert (atoms.segids.tolist(), atoms.resids.tolist()) == (["H", second_id], [36, 0])
    # OpenMM would bond C of one uncapped chain to N of the next, were it not for the TER record.
    molecule = create_chain_mapping([7, 6, 6] * 2)
    names = {"names": ("N", "CA", "C") * 2, "residue_names": ("GLY",) * 6}
    mapping = Mapping.concatenate(
        [with_atom_fields(molecule, residues=(0,) * 3 + (1,) * 3, **names)] * 2
    )
    assert list_bonds(read_openmm_topology(write_files(tmp_path, mapping)[0])) == list(
        mapping.bonds
    )


def test_repeated_residue_numbers_and_atom_names_become_unique():
    peptide = with_atom_fields(create_peptide("GLY " * 4).mapping, residue_numbers=(51, 52, 52, 53))
    residues = [label.format_residue() for label in label_beads(Mapping.concatenate([peptide] * 2))]
    assert " ".join(residues) == "GLY51 GLY52 GLY52A GLY53 GLY54 GLY55 GLY55A GLY56"
    names = ("C", "C1", "C", "CARBON1", "CARBON2")
    chain = with_atom_fields(create_chain_mapping([6] * 5), names=names, residues=(0,) * 5)
    assert [label.name for label in label_beads(chain)] == ["C2", "C1", "C3", "CAR1", "CAR2"]


def test_a_box_of_more_than_10_000_molecules_is_read_by_every_program(tmp_path):
    count, cell = 10_020, np.array([[70.0, 0, 0], [5, 68, 0], [-3, 2, 66]])
    water = cgplugin.load("water").mapping
    molecule = water.species[0].mapping
    pdb_path, psf_path = write_files(tmp_path, Mapping.concatenate([molecule] * count), cell)
    for path in (pdb_path, psf_path):
        universe = import_mdanalysis().Universe(path)
        assert universe.residues.resids.tolist() == list(range(1, count + 1))
    assert universe.atoms.total_mass() == pytest.approx(18.015 * count, rel=1e-4)
    assert mdtraj.load_topology(pdb_path).select("water").size == count
    np.testing.assert_allclose(ase.io.read(pdb_path).cell[:], cell, atol=0.02)
    assert find_bead_types(water, read_openmm_topology(pdb_path)) == list(molecule.types) * count


def test_types_are_recognized_in_every_kind_of_topology(run, tmp_path):
    mapping = run.force_field.mapping
    for topology in (
        read_openmm_topology(run.directory / "topology.pdb"),
        create_bead_topology(mapping),
    ):
        assert tuple(find_bead_types(mapping, topology)) == mapping.types
    # OpenMM's reader renames SOL to HOH and OW to O. The other two species have equal atom names.
    water = with_atom_fields(create_chain_mapping([8]), names=("OW",), residue_names=("SOL",))
    first, second = (
        replace(create_chain_mapping([6, 8]), types=(name, "OH")) for name in ("CH3", "C2H5_long")
    )
    mapping = Mapping.concatenate([water, first, second])
    reordered = Mapping.concatenate([second, water, water, first, second])
    pdb_path, psf_path = write_files(tmp_path, reordered)
    assert tuple(find_bead_types(mapping, read_openmm_topology(pdb_path))) == reordered.types
    assert read_bead_topology(psf_path).molecule.names == reordered.types


@pytest.mark.parametrize("name", ["box-run", "tempering-run"])
def test_the_topology_of_a_released_run_is_recognized(name):
    model, path = open_run(STORED_RUNS / name).force_field, STORED_RUNS / name / "topology.pdb"
    assert tuple(find_bead_types(model.mapping, read_openmm_topology(path))) == model.mapping.types
    assert for_structure(model, path).mapping.types == model.mapping.types


def test_openmm_ml_creates_a_system_from_the_topology_of_a_run(run):
    potential = pytest.importorskip("openmmml").MLPotential("cgplugin", model="alanine-dipeptide")
    system = potential.createSystem(read_openmm_topology(run.directory / "topology.pdb"))
    masses = [system.getParticleMass(bead)._value for bead in range(8)]
    np.testing.assert_allclose(masses, run.force_field.mapping.masses)


def test_a_frame_that_mdtraj_saved_starts_a_run(run, alanine_pdb, tmp_path):
    frame = mdtraj.load(run.trajectory_paths[0], top=run.directory / "topology.pdb")[-1]
    frame.save(tmp_path / "last.pdb")
    applied = for_structure(run.force_field, tmp_path / "last.pdb")
    assert applied.mapping == run.force_field.mapping
    np.testing.assert_allclose(
        match_bead_pdb(applied, tmp_path / "last.pdb")[1], 10 * frame.xyz[0], atol=1e-3
    )
    assert match_bead_pdb(run.force_field, alanine_pdb) is None


@pytest.mark.parametrize("name", ["topology.pdb", "topology.psf"])
def test_mapping_a_run_restores_its_types_masses_and_bonds(run, tmp_path, name):
    options = {"beads": "atoms", "temperature": 300.0}
    map_trajectories(run.directory / name, run.trajectory_paths, tmp_path / "data", **options)
    actual, expected = Dataset.load(tmp_path / "data").mapping, run.force_field.mapping
    assert (actual.types, actual.bonds) == (expected.types, expected.bonds)
    np.testing.assert_allclose(actual.masses, expected.masses, atol=1e-5)


def test_a_pdb_file_needs_a_matching_psf_file_and_a_user_psf_file_is_kept(run, tmp_path):
    path = Path(shutil.copy(run.directory / "topology.pdb", tmp_path / "copy.pdb"))
    with pytest.raises(InputError, match=r"copy the run's topology\.psf"):
        read_bead_topology(path)
    _, psf_path = write_files(tmp_path, create_chain_mapping([6, 8]))
    shutil.copy(psf_path, path.with_suffix(".psf"))
    with pytest.raises(InputError, match="must list the same beads"):
        read_bead_topology(path)
    psf_path.write_text("PSF of the user")
    write_files(tmp_path, run.force_field.mapping)
    assert psf_path.read_text() == "PSF of the user"
