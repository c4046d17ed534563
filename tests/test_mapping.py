"""Bead geometry, mapping files, and the protection of the inputs and outputs of `map`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import mdtraj
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cgplugin.cg.force_map import build_sum_force_map
from cgplugin.cg.mapping import Mapping
from cgplugin.errors import InputError, OutputExistsError
from cgplugin.io.beads import read_beads, write_beads
from cgplugin.modelfile import locate_model
from cgplugin.numerics import geometry
from cgplugin.workflows.beads import choose_mapping
from cgplugin.workflows.mapping import map_trajectories

BACKBONE = [[4], [6], [8], [10], [14], [16]]


@pytest.fixture(scope="module")
def molecule(alanine):
    return alanine.mapping.molecule


@pytest.fixture(scope="module")
def atoms(reference):
    topology = mdtraj.load_topology(reference.path.with_name("topology.pdb"))
    return mdtraj.Trajectory(next(reference.read_chunks())["positions"] / 10, topology)


def test_bead_positions_match_mdtraj_centers_of_mass(data, atoms):
    for bead, group in enumerate(data.mapping.groups):
        expected = 10 * mdtraj.compute_center_of_mass(atoms.atom_slice(group))
        np.testing.assert_allclose(data.positions[:, bead], expected, atol=2e-4)


def test_internal_coordinates_match_mdtraj(atoms):
    path = np.array([[4, 6, 8, 14]])
    angles = geometry.compute_dihedrals(atoms.xyz, path)
    np.testing.assert_allclose(np.sin((angles - mdtraj.compute_phi(atoms)[1]) / 2), 0, atol=1e-4)
    expected = np.cos(mdtraj.compute_angles(atoms, path[:, :3]))
    np.testing.assert_allclose(
        geometry.compute_angle_cosines(atoms.xyz, path[:, :3]), expected, atol=1e-5
    )


def test_bead_bonds_and_backbone_dihedrals(alanine):
    assert alanine.mapping.bonds == ((0, 1), (1, 2), (2, 3), (3, 4), (3, 5), (5, 6), (6, 7))
    assert alanine.mapping.backbone_dihedrals()["ALA2"].tolist() == [[1, 2, 3, 5], [2, 3, 5, 6]]


def test_beads_are_bonded_through_unmapped_atoms(molecule):
    assert Mapping.from_groups(molecule, [[1], [8], [18]], "ABC").bonds == ((0, 1), (1, 2))


@given(seed=st.integers(0, 99))
def test_constraint_forces_cancel_in_every_bead(molecule, reference, seed):
    """Arbitrary constraint forces must not change the beads' forces."""
    rng, forces = np.random.default_rng(seed), np.zeros((22, 3))
    for i, j in reference.constraints:
        forces[[i, j]] += np.outer([1, -1], rng.normal(size=3))
    mapping = Mapping.from_groups(molecule, BACKBONE, "ABCDAB")
    matrix = build_sum_force_map(mapping, reference.constraints)
    np.testing.assert_allclose(matrix @ forces, 0, atol=1e-12)
    np.testing.assert_allclose(matrix @ mapping.position_matrix().T, np.eye(6))


def test_constraint_between_two_beads_is_rejected(molecule, reference):
    with pytest.raises(InputError, match=r"6 \(ALA2:N\) and 7 \(ALA2:H\) are constrained"):
        build_sum_force_map(Mapping.from_groups(molecule, [[6], [7]], "AB"), reference.constraints)


def test_heavy_scheme_gives_one_bead_per_heavy_atom(molecule):
    assert " ".join(choose_mapping(molecule, "heavy", None).types) == "CH3 C O NH CH CH3 C O NH CH3"


@given(labels=st.lists(st.integers(0, 5), min_size=20, max_size=20))
def test_mapping_file_round_trip(molecule, tmp_path_factory, labels):
    labels = np.array([1, 2, *labels])  # atoms with label 0 are unmapped
    groups = [np.flatnonzero(labels == label) for label in set(labels) - {0}]
    mapping = Mapping.from_composition(molecule, groups, range(len(groups)))
    path = tmp_path_factory.mktemp("beads") / "beads.txt"
    write_beads(path, mapping)
    assert read_beads(path, molecule) == mapping


def test_mapping_file_accepts_common_separators(molecule, tmp_path):
    (tmp_path / "beads").write_bytes("\ufeff\r\nB:\t7, 6 # amide\r\n\r\n  A 0 – 3;4\r\n".encode())
    mapping = read_beads(tmp_path / "beads", molecule)
    assert (mapping.types, mapping.groups) == (("A", "B"), ((0, 1, 2, 3, 4), (6, 7)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A 0-3\nB 3-5", "atom 3 .* more than once"),
        ("A 1-4\nB 5-22", "line 2: there is no atom 22; expected 0 to 21"),
        ("0 1 2\n3 4", "line 1: .* a type that starts with a letter"),
        ("A 0-3\nB", "line 2"),
        ("A 3-0\nB 4", "an index or a range.*got '3-0'"),
        ("A 0 CA\nB 4", "an index or a range.*got 'CA'"),
        ("", "0 beads"),
    ],
)
def test_invalid_mapping_file_error_names_the_cause(molecule, tmp_path, text, message):
    (tmp_path / "beads").write_text(text)
    with pytest.raises(InputError, match=message):
        read_beads(tmp_path / "beads", molecule)


def test_edited_mapping_is_used_and_preserved(reference, tmp_path):
    inputs = reference.path.with_name("topology.pdb"), [reference.path], tmp_path / "data.st"
    text = tmp_path / "data.beads.txt"
    text.write_text("LEFT 0-9 # mine\nRIGHT 10-21\n")
    with pytest.raises(OutputExistsError, match=r"data\.beads\.txt"):
        map_trajectories(*inputs, beads="heavy")
    assert map_trajectories(*inputs, beads=text, overwrite=True).mapping.types == ("LEFT", "RIGHT")
    with pytest.raises(OutputExistsError, match="may hold your edits"):
        map_trajectories(*inputs, beads="heavy", overwrite=True)
    assert "# mine" in text.read_text()


def test_generated_mapping_is_replaced_unless_edited(reference, tmp_path):
    inputs = reference.path.with_name("topology.pdb"), [reference.path], tmp_path / "data"
    text = tmp_path / "data.beads.txt"
    map_trajectories(*inputs, beads="heavy")
    map_trajectories(*inputs, beads="residue", overwrite=True)
    edited = text.read_text().replace("\nALA", "\nMID")
    assert "\nMID" in edited
    text.write_text(edited)
    with pytest.raises(OutputExistsError, match="may hold your edits"):
        map_trajectories(*inputs, beads="residue", overwrite=True)
    assert text.read_text() == edited


@pytest.mark.parametrize(
    ("output", "beads"),
    [
        ("topology.pdb", "heavy"),
        ("positions.npy", "heavy"),
        ("forces.npy", "heavy"),
        ("beads.txt", "beads.txt"),
        ("moinn.safetensors", "moinn.safetensors:2"),
    ],
)
def test_no_input_is_overwritten(cli, alanine_pdb, reference, tmp_path, output, beads):
    shutil.copy(alanine_pdb, "topology.pdb")
    shutil.copy(locate_model("moinn"), "moinn.safetensors")
    (tmp_path / "beads.txt").write_text("A 0-9\nB 10-21\n")
    for name in ("positions", "forces"):
        np.save(name, next(reference.read_chunks())[name][:5])
    original = (tmp_path / output).read_bytes()
    arguments = f"positions.npy --forces forces.npy --units metal --beads {beads} -o {output}"
    assert "would replace the input" in cli(f"map topology.pdb {arguments} --overwrite")[2]
    assert (tmp_path / output).read_bytes() == original


def test_concurrent_job_on_the_same_output_is_rejected(reference, tmp_path):
    inputs = reference.path.with_name("topology.pdb"), [reference.path], tmp_path / "data"
    errors = []

    def start_second_job(task, completed, total, note=""):
        if completed < total:
            with ThreadPoolExecutor(1) as pool:
                job = pool.submit(map_trajectories, *inputs, beads="residue", overwrite=True)
                errors.append(job.exception())

    map_trajectories(*inputs, beads="heavy", progress=start_second_job)
    assert "another process is writing" in str(errors[0])


def test_insufficient_disk_space_is_rejected(reference, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    topology = reference.path.with_name("topology.pdb")
    with pytest.raises(InputError, match="mapping about 3,000 frames would need"):
        map_trajectories(topology, [reference.path], tmp_path / "data", beads="heavy")
    assert not list(tmp_path.iterdir())
