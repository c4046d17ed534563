"""`cgplugin moieties`, and the libraries that all of MoINN's commands read."""

import csv
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.db import connect
from ase.io import write
from rdkit import Chem
from rdkit.Chem import rdDistGeom

from cgplugin.errors import InputError, OutputExistsError
from cgplugin.io.libraries import Energy, read_library
from cgplugin.modelfile import locate_model
from cgplugin.workflows.moieties import find_moieties
from cgplugin.workflows.reaction import reaction_coordinate
from cgplugin.workflows.selection import select_molecules
from cgplugin.workflows.train_moinn import train_moinn

SMILES = {"ethanol": "CCO", "thiophene": "c1ccsc1", "chloroacetamide": "NC(=O)CCl"}


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_library(path):
    molecules = [Chem.AddHs(Chem.MolFromSmiles(f"{s} {name}")) for name, s in SMILES.items()]
    frames = []
    for mol in molecules:
        rdDistGeom.EmbedMolecule(mol, randomSeed=1)
        numbers = [atom.GetAtomicNum() for atom in mol.GetAtoms()]
        info = {"name": mol.GetProp("_Name")}
        frames.append(Atoms(numbers, mol.GetConformer().GetPositions(), info=info))
    if path.suffix == ".smi":
        path.write_text("".join(f"{smiles} {name}\n" for name, smiles in SMILES.items()))
    elif path.suffix == ".sdf":
        path.write_text("".join(f"{Chem.MolToMolBlock(mol)}$$$$\n" for mol in molecules))
    elif path.suffix == ".db":
        with connect(path) as database:
            for frame in frames:
                database.write(frame, name=frame.info["name"])
    else:
        write(path, frames)
    return path


@pytest.mark.parametrize("suffix", [".smi", ".sdf", ".xyz", ".extxyz", ".db", ".traj"])
def test_every_format_gives_the_same_moieties_and_a_subset_in_that_format(tmp_path, suffix):
    path = write_library(tmp_path / f"library{suffix}")
    beads = {t.entry.name: list(map(t.formula, t.beads)) for t in find_moieties(path).molecules}
    assert list(beads) == list(SMILES)
    assert beads["ethanol"] == ["CH3", "CH2", "OH"]
    assert beads["chloroacetamide"][:2] == ["NH2", "CO"]
    selected = select_molecules(path, 2, tmp_path / "out").entries
    (subset,) = (tmp_path / "out").glob("subset.*")
    assert subset.suffix == (".extxyz" if suffix == ".traj" else suffix)
    for reloaded, entry in zip(read_library(subset).entries, selected, strict=True):
        assert reloaded.name == entry.name
        np.testing.assert_allclose(reloaded.positions, entry.positions, atol=1e-6)


def test_a_schnetpack_database_is_read_in_its_units(tmp_path):
    water = molecule("H2O")
    scaled = water.copy()
    scaled.positions /= 0.52917721
    with connect(tmp_path / "spk.db") as database:
        database.metadata = {"_distance_unit": "Bohr", "_property_unit_dict": {"U0": "Hartree"}}
        database.write(scaled, data={"U0": np.array([-2.0])})
    (entry,) = read_library(tmp_path / "spk.db", energy=Energy("U0")).entries
    np.testing.assert_allclose(entry.positions, water.positions, atol=1e-6)
    assert entry.energy == pytest.approx(-54.42277)


def test_the_command_reports_invalid_molecules_and_escapes_user_text(cli):
    Path("in.smi").write_text("CCO =1+1\nC1CC broken\nCBr bromide\nc1ccccc1 <b>benzene</b>\n")
    status, _, errors = cli("moieties in.smi -o out")
    assert status == 0
    assert "broken" in errors
    assert "(bromide): the element Br" in errors
    rows = read_rows("out/molecules.csv")
    assert [(r["number"], r["name"]) for r in rows] == [("1", "'=1+1"), ("4", "<b>benzene</b>")]
    assert (rows[1]["moieties"], len(read_rows("out/skipped.csv"))) == ("C6H6", 2)
    assert "&lt;b&gt;benzene" in Path("out/report.html").read_text("utf-8")
    assert Path("out/pictures/molecule-000004.png").read_bytes().startswith(b"\x89PNG")
    assert sum(int(row["atoms"]) for row in read_rows("out/types.csv")) == 9 + 12
    assert read_rows("out/largest.csv")[0]["moiety"] == "C6H6"

    assert "already holds" in cli("moieties in.smi -o out")[2]
    assert "no file" in cli("moieties absent.smi -o out --overwrite")[2]
    assert read_rows("out/molecules.csv") == rows
    assert cli("moieties CCCCCC -o out --overwrite --bead-size 3")[0] == 0
    assert read_rows("out/molecules.csv")[0]["beads"] == "C3H7 C3H7"
    assert not Path("out/pictures/molecule-000004.png").exists()


@pytest.mark.parametrize(
    "command", ["moieties", "select -n 1", "reaction-coordinate", "train-moinn"]
)
def test_empty_input_is_an_error(cli, command):
    Path("empty.xyz").write_text("\n")
    assert cli(f"{command} empty.xyz -o out")[::2] == (1, "error: empty.xyz contains no molecule\n")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "command",
    [
        "moieties in.smi --model skipped.csv -o .",
        "select in.smi -n 1 --model skipped.csv -o .",
        "reaction-coordinate in.smi --model skipped.csv -o .",
        "train-moinn in.smi --features skipped.csv -o skipped.csv",
        "train-moinn in.smi -o in.smi",
    ],
)
def test_no_input_is_overwritten(cli, command):
    Path("in.smi").write_text("C\nCC\n")
    shutil.copy(locate_model("moinn"), "skipped.csv")
    assert "would replace the input" in cli(f"{command} --overwrite")[2]
    assert Path("in.smi").read_text() == "C\nCC\n"
    assert Path("skipped.csv").read_bytes() == locate_model("moinn").read_bytes()


@pytest.mark.parametrize(
    "run_job",
    [
        find_moieties,
        reaction_coordinate,
        train_moinn,
        lambda source, output, **options: select_molecules(source, 1, output, **options),
    ],
)
def test_a_second_job_is_rejected_as_soon_as_the_first_starts(tmp_path, run_job):
    arguments = [molecule("H2O")] * 3, tmp_path / "out"

    def start_second_job(*_):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run_job, *arguments, overwrite=True).result()

    with pytest.raises(OutputExistsError, match="another process is writing"):
        run_job(*arguments, progress=start_second_job)


def test_a_library_names_ten_chosen_stereoisomers_and_counts_the_rest():
    smiles = [
        f"{chain}C({group})O" for chain in ("C", "CC", "N", "S") for group in ("F", "Cl", "Br")
    ]
    notes = read_library(smiles).notes
    assert sum(note.startswith("chose the stereoisomer ") and "@" in note for note in notes) == 10
    assert notes["chose other stereoisomers"] == 2


def test_the_smallest_molecules_are_drawn(tmp_path):
    statistics = find_moieties(["[H][H]", "[Cl-]", "O.O"], tmp_path, bead_size=2)
    assert statistics.molecules[0].beads == [(0, 1)]
    assert len(list(tmp_path.glob("pictures/molecule-*.png"))) == 3


def test_a_corrupt_database_is_rejected_and_unmodified(tmp_path):
    (tmp_path / "a.db").touch()
    with pytest.raises(InputError, match="no ASE or SchNetPack file"):
        read_library(tmp_path / "a.db")
    assert not (tmp_path / "a.db").read_bytes()


def test_rings_are_classified_as_in_rdkit_without_bond_orders():
    smiles = ["c1ccccc1", "c1cc[nH]c1", "C1CCOCC1", "C1CC=CCC1", "C1CCC1", "O=C1C=CC(=O)C=C1"]
    atoms = [entry.atoms() for entry in read_library(smiles).entries]
    statistics = find_moieties(atoms)
    kinds = [[ring.kind for ring in assignment.rings] for assignment in statistics.molecules]
    assert kinds == [["aromatic"], ["aromatic"], ["saturated"], [], [], []]
    assert ("aromatic", 6, 1, 1.0, 1.0) in statistics.ring_means


def test_all_twenty_amino_acids_have_the_same_backbone_beads():
    peptides = [Chem.MolFromSequence(f"G{code}G") for code in "ACDEFGHIKLMNPQRSTVWY"]
    statistics = find_moieties(peptides)
    assert len(statistics.molecules) == 20
    for assignment in statistics.molecules:
        beads = {atom: assignment.formula(group) for group in assignment.beads for atom in group}
        pattern = Chem.MolFromSmarts("[NH2][CH2]C(=O)NCC(=O)N[CH2]")
        atoms = assignment.entry.with_bond_orders().GetSubstructMatch(pattern)
        assert [beads[atoms[index]] for index in (2, 6, 8)] == ["CO", "CO", "NH"]
