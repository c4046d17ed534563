"""Preparation of raw entries, sequences and small molecules, checked with OpenMM and RDKit."""

import gzip
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import openmm
import pytest
from openmm import app
from rdkit import Chem
from rdkit.Chem import AllChem
from scipy.spatial import KDTree

from cgplugin.errors import InputError, OutputExistsError
from cgplugin.io.pdb import read_pdb
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.preparation.inputs import PreparationOptions, load_structure, prepare_input
from cgplugin.workflows.prepare import prepare
from cgplugin.workflows.structures import for_structure

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
PARACETAMOL = "CC(=O)Nc1ccc(O)cc1"


@pytest.fixture(scope="module")
def amber():
    return app.ForceField("amber99sbildn.xml", "tip3p.xml")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_records(sequence, **options):
    """Return the heavy-atom records of a built peptide."""
    text = prepare_input(None, PreparationOptions(sequence, **options))[1]
    return list_heavy_records(text)


def list_heavy_records(text):
    records = (line for line in text.splitlines() if line.startswith(("ATOM", "HETATM")))
    return [line for line in records if line[76:78] != " H"]


def embed_records(molecule):
    molecule = Chem.AddHs(molecule)
    AllChem.EmbedMolecule(molecule, randomSeed=3)
    return list_heavy_records(Chem.MolToPDBBlock(molecule))


def write_records(records, name="input.pdb"):
    Path(name).write_text("\n".join([*records, "END\n"]))
    return name


def translate_record(line, offset, chain=None):
    position = np.array([float(line[i : i + 8]) for i in (30, 38, 46)]) + offset
    coordinates = "".join(f"{value:8.3f}" for value in position)
    return f"{line[:21]}{chain or line[21]}{line[22:30]}{coordinates}{line[54:]}"


def format_hetero_record(name, residue, number, position, element):
    line = f"HETATM  900 {name:<4} {residue:>3} A{number:4d}    {'   0.000' * 3}  1.00  0.00"
    return translate_record(line, position) + f"{element:>12}"


def list_residue_labels(structure):
    return [f"{r.name} {r.chain.id}{r.id}" for r in structure.topology.residues()]


def compute_charge(amber, path):
    """Return the total charge in Amber of a file that OpenMM reads; every template must match."""
    system = amber.createSystem(app.PDBFile(str(path)).topology)
    (force,) = (force for force in system.getForces() if isinstance(force, openmm.NonbondedForce))
    terms = map(force.getParticleParameters, range(system.getNumParticles()))
    return round(sum(charge._value for charge, _, _ in terms))


def list_stereocenters(path):
    molecule = Chem.MolFromPDBFile(str(path), removeHs=False, sanitize=False)
    molecule.UpdatePropertyCache(strict=False)
    Chem.AssignStereochemistryFrom3D(molecule)
    Chem.rdCIPLabeler.AssignCIPLabels(molecule)
    return {
        (info.GetResidueName(), info.GetName().strip()): atom.GetProp("_CIPCode")
        for atom in molecule.GetAtoms()
        if atom.HasProp("_CIPCode") and (info := atom.GetPDBResidueInfo())
    }


def compute_min_distance(structure, is_included):
    """Return the shortest distance between included atoms that are more than two bonds apart."""
    pairs = KDTree(structure.positions).query_pairs(3.0, output_type="ndarray")
    is_near = structure.molecule.find_pairs_within_bonds(2).toarray() > 0
    pairs = pairs[is_included[pairs].all(1) & ~is_near[pairs[:, 0], pairs[:, 1]]]
    return np.linalg.norm(np.subtract(*structure.positions[pairs.T]), axis=1).min(initial=3.0)


def test_a_built_chain_has_natural_stereocenters_trans_bonds_and_no_strain(amber):
    structure = prepare(None, "chain.pdb", sequence=AMINO_ACIDS, caps=True)
    assert list_residue_labels(structure)[::21] == ["ACE A0", "NME A21"]
    names = set(structure.molecule.residue_names) - {"ACE", "NME", "GLY"}
    expected = {(name, "CA"): "R" if name == "CYS" else "S" for name in names}
    assert list_stereocenters("chain.pdb") == expected | {("ILE", "CB"): "S", ("THR", "CB"): "R"}
    paths = np.array(structure.molecule.find_backbone_paths())
    omega = compute_dihedrals(structure.positions, np.vstack([paths[:, :4], paths[:, 3:]]))
    assert len(omega) == 40 and np.degrees(abs(omega)).min() > 179
    assert compute_min_distance(structure, structure.numbers > 1) > 2.6
    assert compute_min_distance(structure, structure.numbers > 0) > 1.5
    system = amber.createSystem(structure.topology)
    positions = structure.positions / 10
    for force in system.getForces():
        if isinstance(force, openmm.HarmonicBondForce):
            terms = map(force.getBondParameters, range(force.getNumBonds()))
            for i, j, length, _ in terms:
                distance = np.linalg.norm(positions[i] - positions[j])
                assert distance == pytest.approx(length._value, abs=0.008)
        if isinstance(force, openmm.HarmonicAngleForce):
            for i, j, k, angle, _ in map(force.getAngleParameters, range(force.getNumAngles())):
                u, v = positions[i] - positions[j], positions[k] - positions[j]
                actual = np.arccos(u @ v / np.linalg.norm(u) / np.linalg.norm(v))
                assert actual == pytest.approx(angle._value, abs=np.radians(15))


@pytest.mark.parametrize(("ph", "charge"), [(None, -1), (2, 2), (6, 0), (11, -3)])
def test_the_ph_sets_the_charge(amber, ph, charge):
    prepare(None, "chain.pdb", sequence="PDEHKCG", ph=ph)
    assert compute_charge(amber, "chain.pdb") == charge


def test_the_result_depends_on_no_random_state_and_leaves_it_unchanged():
    source, texts = write_records(r for r in build_records("KWH") if r[13:15] != "CG"), []
    for seed in (1, 2):
        random.seed(seed)
        state = random.getstate()
        texts.append(prepare_input(source, PreparationOptions())[1])
        assert random.getstate() == state
    assert texts[0] == texts[1]


def test_a_complete_file_is_unchanged(alanine_pdb):
    structure, expected = prepare(alanine_pdb, "copy.pdb"), read_pdb(alanine_pdb)
    assert Path("copy.pdb").read_text() == Path(alanine_pdb).read_text()
    assert structure.molecule == expected.molecule and structure.notes == ()
    np.testing.assert_array_equal(structure.positions, expected.positions)


@pytest.mark.slow
def test_a_complete_file_loads_neither_pdbfixer_nor_rdkit():
    code = (
        "import sys; from cgplugin.preparation.inputs import load_structure; "
        "load_structure('alanine-dipeptide'); print({'pdbfixer', 'rdkit'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_missing_atoms_are_added_and_the_others_do_not_move(amber):
    missing = ("OXT", "CG", "CG2", "CZ")
    complete = build_records("FTIKP")
    records = [
        r for r in complete if r[12:16].strip() not in missing and r[13:26] != "O   THR A   2"
    ]
    structure = prepare(write_records(records), "prepared.pdb")
    assert f"Added {len(complete) - len(records) - 1} heavy atoms to PHE A 1" in structure.notes[0]
    assert compute_charge(amber, "prepared.pdb") == 1
    centers = list_stereocenters("prepared.pdb")
    assert (centers["THR", "CB"], centers["ILE", "CB"]) == ("R", "S")
    retained = {r[12:54] for r in records if r[12:16].strip() in ("N", "CA", "C", "CB", "OG1")}
    assert retained <= {r[12:54] for r in list_heavy_records(Path("prepared.pdb").read_text())}


def test_a_truncated_side_chain_is_detected_although_hydrogens_replace_it():
    text = prepare_input(None, PreparationOptions("GAG"))[1].replace("ALA", "CYS")
    assert load_structure(write_records([text])).notes[0] == "Added 1 heavy atom to CYS A 2"


def test_a_rebuilt_proline_ring_is_closed_and_coplanar_with_the_peptide_bond():
    records = build_records("GAG")
    structure = load_structure(write_records(r.replace("ALA", "PRO") for r in records))
    indices = {structure.molecule.format_atom_label(i): i for i in range(len(structure))}
    improper = [[indices[name] for name in ("GLY1:C", "PRO2:CA", "PRO2:N", "PRO2:CD")]]
    assert np.degrees(abs(compute_dihedrals(structure.positions, np.array(improper)))) > 179
    lengths = np.linalg.norm(np.subtract(*structure.positions[structure.bonds]), axis=1)
    assert lengths.max() < 1.56


def test_a_metal_ion_deprotonates_its_cysteine():
    records = build_records("GCG")
    atoms = {r[13:15]: np.array(r[30:54].split(), float) for r in records if r[17:20] == "CYS"}
    position = atoms["SG"] + 1.3 * (atoms["SG"] - atoms["CB"])
    source = write_records([*records, format_hetero_record("ZN", "ZN", 9, position, "ZN")])
    assert "HG" in prepare(source, "apo.pdb").molecule.names
    assert "HG" not in prepare(source, "holo.pdb", keep=["ZN"]).molecule.names


def test_a_rebuilt_side_chain_avoids_an_obstacle():
    records = build_records("AKA")
    position = next([float(x) for x in r[30:54].split()] for r in records if r[13:15] == "CE")
    records = [r for r in records if r[13:15] not in ("CG", "CD", "CE", "NZ")]
    source = write_records([*records, format_hetero_record("CL", "CL", 9, position, "CL")])
    structure = prepare(source, "prepared.pdb", keep=["CL"])
    distances = np.linalg.norm(structure.positions - position, axis=1)
    assert np.sort(distances[structure.numbers > 1])[1] > 3.0


@pytest.mark.parametrize(
    ("missing", "labels"),
    [((3, 4, 5), ["NME A3", "ACE A5", "ALA A6"]), ((3,), ["ALA A4", "ALA A5", "ALA A6"])],
)
def test_a_chain_break_stays_open(amber, missing, labels):
    records = [r for r in build_records("A" * 7) if int(r[22:26]) not in missing]
    structure = prepare(write_records(records), "prepared.pdb")
    assert list_residue_labels(structure) == ["ALA A1", "ALA A2", *labels, "ALA A7"]
    assert f"chain break between ALA A 2 and ALA A {missing[-1] + 1} open" in structure.notes[0]
    assert sum(map(len, structure.molecule.species_atom_indices)) == 2
    assert compute_charge(amber, "prepared.pdb") == 0


def test_a_chain_break_is_detected_although_all_hydrogens_are_present():
    lines = prepare_input(None, PreparationOptions("A" * 7))[1].splitlines()
    source = write_records(r for r in lines if r.startswith("ATOM") and int(r[22:26]) != 4)
    assert "chain break" in load_structure(source).notes[0]
    assert load_structure(source, repair=False).notes == ()


@pytest.mark.parametrize(
    ("helm", "note"),
    [
        ("PEPTIDE1{C.G.G.C}$PEPTIDE1,PEPTIDE1,1:R3-4:R3$$$", "1 disulfide: CYS A 1 to CYS A 4"),
        ("PEPTIDE1{P.G.G.G.G}$PEPTIDE1,PEPTIDE1,5:R2-1:R1$$$", "peptide between GLY A 5 and PRO"),
    ],
    ids=["disulfide", "head-to-tail"],
)
def test_rings_are_closed_without_conect_records(amber, helm, note):
    structure = prepare(write_records(embed_records(Chem.MolFromHELM(helm))), "prepared.pdb")
    assert note in structure.notes[0]
    assert len(structure) == Chem.AddHs(Chem.MolFromHELM(helm)).GetNumAtoms()
    assert compute_charge(amber, "prepared.pdb") == 0
    assert load_structure("prepared.pdb").notes == ()


def test_nonstandard_residues_are_replaced_and_explicit_protonation_is_kept(amber):
    text = "\n".join(build_records("AMSHDA")).replace("MET", "MSE").replace("SER", "XYZ")
    records = text.replace("HIS", "HSP").replace("ASP", "ASH").splitlines()
    records = [f"{r[:12]}SE  {r[16:76]}SE" if r[13:15] == "SD" else r for r in records]
    source = write_records(["MODRES 0XXX XYZ A    3  SER  MODIFIED SERINE", *records])
    assert "MSE A 2 with MET, XYZ A 3 with SER" in prepare(source, "explicit.pdb").notes[0]
    prepare(source, "neutral.pdb", ph=7)
    assert [compute_charge(amber, name) for name in ("explicit.pdb", "neutral.pdb")] == [1, -1]


def test_only_prepare_replaces_a_modified_residue_that_has_all_atoms():
    text = prepare_input(None, PreparationOptions("ASA"))[1].replace("SER", "XYZ")
    source = write_records(["MODRES 0XXX XYZ A    2  SER  MODIFIED SERINE", text])
    assert load_structure(source).notes == ()
    assert "XYZ A 2 with SER" in prepare(source, "prepared.pdb").notes[0]


def test_an_unidentified_atom_is_removed():
    unidentified = format_hetero_record("UNK", "UNX", 9, [0, 0, 20], "X")
    assert "UNX (1" in load_structure(write_records([*build_records("GG"), unidentified])).notes[0]


def test_charmm_caps_inside_a_residue_are_kept(amber):
    names = {"CH3 ACE A   0": "CAY", "C   ACE A   0": "CY ", "O   ACE A   0": "OY "}
    names |= {"N   NME A   2": "NT ", "C   NME A   2": "CAT"}
    text = "\n".join(build_records("A", caps=True)).replace("HETATM", "ATOM  ")
    for label, name in names.items():
        text = text.replace(label, f"{name} ALA A   1")
    structure = prepare(write_records([text]), "prepared.pdb")
    assert list_residue_labels(structure) == ["ACE A0", "ALA A1", "NME A2"]
    assert compute_charge(amber, "prepared.pdb") == 0


def test_models_and_alternate_locations_are_selected():
    first = build_records("AS")
    index = next(index for index, record in enumerate(first) if record[13:15] == "OG")
    locations = [f"{first[index][:16]}{label}{first[index][17:]}" for label in "AB"]
    first[index : index + 1] = locations[0], translate_record(locations[1], [1, 0, 0])
    second = [translate_record(record, [0, 0, 5]) for record in first]
    source = write_records(["MODEL 1", *first, "ENDMDL", "MODEL 2", *second, "ENDMDL"])
    default, other = prepare(source, "1.pdb"), prepare(source, "2.pdb", model=2)
    assert "first of 2 models" in default.notes[0] and "removed 1 atom" in default.notes[1]
    assert locations[0][30:54] in Path("1.pdb").read_text()
    np.testing.assert_allclose(other.positions - [0, 0, 5], default.positions, atol=2e-3)
    with pytest.raises(InputError, match="`model` is 3; expected 1 to 2"):
        prepare(source, "3.pdb", model=3)


def test_gzipped_mmcif_keeps_the_authors_chain_ids_and_residue_numbers(amber):
    keys = "type_symbol label_atom_id label_alt_id label_comp_id label_asym_id label_seq_id "
    keys += "Cartn_x Cartn_y Cartn_z auth_seq_id pdbx_PDB_ins_code auth_asym_id"
    lines = ["data_test", "loop_", *(f"_atom_site.{key}" for key in keys.split())]
    for label, author, offset in (("A", "H", 0), ("B", "L", 12), ("C", "LL", 24)):
        for r in (translate_record(record, [0, 0, offset]) for record in build_records("GAG")):
            number = {1: "52 ?", 2: "52 A", 3: "60 ?"}[int(r[22:26])]
            lines += [f"{r[76:78]} {r[12:16]} . {r[17:20]} {label} {r[22:26]} {r[30:54]}"]
            lines[-1] += f" {number} {author}"
    lines.append("O O . HOH D . 30.0 30.0 30.0 101 ? H")
    Path("entry.cif.gz").write_bytes(gzip.compress("\n".join([*lines, "#\n"]).encode()))
    structure = prepare("entry.cif.gz", "prepared.pdb")
    residues = app.PDBFile("prepared.pdb").topology.residues()
    expected = [chain + number for chain in "HLA" for number in ("52 ", "52A", "60 ")]
    assert [r.chain.id + r.id + r.insertionCode for r in residues] == expected
    assert "chain LL to A" in structure.notes[0] and "HOH (1 residue)" in structure.notes[1]
    assert compute_charge(amber, "prepared.pdb") == 0
    assert set(prepare("entry.cif.gz", "L.pdb", chains=["L"]).molecule.chain_ids) == {"L"}


def test_ligands_are_reported_or_kept(cli):
    acetate = [
        translate_record(r, [0, 0, 15], "A") for r in embed_records(Chem.MolFromSmiles("CC(=O)O"))
    ]
    acetate = [r.replace("UNL A   1", "ACT A 101") for r in acetate]
    water = format_hetero_record("O", "HOH", 102, [0, 0, 20], "O")
    cell = "CRYST1   40.000   40.000   40.000  90.00  90.00  90.00 P 21 21 21"
    write_records([cell, *build_records("GA"), "TER", *acetate, water])
    output = cli("prepare input.pdb -o protein.pdb")[1]
    assert "ACT (1 residue)" in output and "--keep NAME=SMILES" in output
    assert "HOH (1 residue)" in output and "Removed the unit cell" in output
    assert "--keep ACT=SMILES" in cli("prepare input.pdb -o all.pdb --keep ACT")[2]
    assert "does not match ACT A 101" in cli("prepare input.pdb -o all.pdb --keep ACT=CCCO")[2]
    assert "water: ACT, HOH" in cli("prepare input.pdb -o all.pdb --keep ZN")[2]
    assert cli("prepare input.pdb -o all.pdb --keep ACT=CC(=O)[O-] --keep HOH")[0] == 0
    structure = load_structure("all.pdb")
    assert structure.notes == () and len(structure) == len(load_structure("protein.pdb")) + 7 + 3
    assert sum(structure.molecule.formal_charges) == -1


def test_a_box_keeps_its_solvent_and_cell(amber):
    grid = np.indices((5, 5, 5)).reshape(3, -1).T * 3.1
    waters = [format_hetero_record("O", "HOH", n, x, "O") for n, x in enumerate(grid, 1)]
    cell = "CRYST1   15.500   15.500   15.500  90.00  90.00  90.00 P 1"
    structure = prepare(write_records([cell, *waters]), "box.pdb")
    np.testing.assert_allclose(structure.cell, 15.5 * np.eye(3), atol=1e-6)
    assert len(structure) == 3 * 125 and compute_charge(amber, "box.pdb") == 0


def test_a_nucleic_acid_gets_amber_termini(amber):
    records = embed_records(Chem.MolFromSequence("AT", flavor=7))  # with a 5' phosphate
    structure = prepare(write_records(r for r in records if r[13:15] != "N1"), "prepared.pdb")
    assert any("5' phosphate" in note for note in structure.notes)
    assert compute_charge(amber, "prepared.pdb") == -1


@pytest.mark.parametrize(
    "smiles", [PARACETAMOL, "C[C@H]([NH3+])C(=O)[O-]", r"C/C=C\[N+](=O)[O-]", "ClC(Cl)(Cl)Cl"]
)
def test_a_small_molecule_keeps_its_bond_orders_through_the_pdb_file(smiles):
    for structure in (prepare(smiles, "molecule.pdb"), load_structure("molecule.pdb")):
        assert Chem.MolToSmiles(Chem.RemoveHs(structure.lewis)) == Chem.CanonSmiles(smiles)
        assert [a.GetAtomicNum() for a in structure.lewis.GetAtoms()] == list(structure.numbers)
        assert structure.topology.getNumBonds() == structure.lewis.GetNumBonds()


def test_a_complete_sdf_keeps_its_atom_order_and_coordinates():
    molecule = Chem.AddHs(Chem.MolFromSmiles("CCO"))
    AllChem.EmbedMolecule(molecule, randomSeed=1)
    molecule = Chem.RenumberAtoms(molecule, list(range(9))[::-1])
    Path("ethanol.sdf").write_text(2 * (Chem.MolToMolBlock(molecule) + "$$$$\n"))
    structure = load_structure("ethanol.sdf")
    assert structure.numbers.tolist() == [1] * 6 + [8, 6, 6] and "first of 2" in structure.notes[0]
    np.testing.assert_allclose(
        structure.positions, molecule.GetConformer().GetPositions(), atol=1e-3
    )


def test_a_fasta_file_builds_the_chain_of_its_sequence(cli):
    Path("peptide.fasta").write_text(">first\nav\nGS*\n>second\nGG\n")
    assert "first of 2 sequences" in cli("prepare peptide.fasta --caps -o fasta.pdb")[1]
    assert "Wrote 56 atoms" in cli("prepare --sequence AVGS --caps -o sequence.pdb")[1]
    assert Path("fasta.pdb").read_text() == Path("sequence.pdb").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "got neither"),
        ("CCO --sequence AA", "got both"),
        ("--sequence AXG", "'X' at position 2"),
        (f"--sequence {'A' * 2001}", "expected 1 to 2,000"),
        ("--sequence AA --ph nan", "expected 0 to 14"),
        ("--sequence AA --keep ZN", "--keep applies only"),
        ("CCO --ph 7", "--ph applies only"),
        ("AVGS", "a peptide as --sequence"),
        ("missing.cif", "no file missing.cif"),
        ("text.cif", "cannot be read as an mmCIF file"),
        ("trace.pdb", "Cα trace"),
        ("ethanol.pdb", "has no hydrogens"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_input_is_refused_and_writes_nothing(cli, arguments, message):
    Path("text.cif").write_text("data_test\n_cell.length_a 5\n")
    if "trace" in arguments:
        write_records([r for r in build_records("AAA") if r[13:15] == "CA"], "trace.pdb")
    write_records(embed_records(Chem.MolFromSmiles("CCO")), "ethanol.pdb")
    status, _, error = cli(f"prepare {arguments} -o prepared.pdb")
    assert status == 1 and message in error and not Path("prepared.pdb").exists()


def test_the_input_and_earlier_output_are_protected():
    source = write_records(build_records("GG"))
    with pytest.raises(InputError, match="would replace the input"):
        prepare(source, source, overwrite=True)
    with pytest.raises(OutputExistsError):
        prepare("CCO", source)


def test_a_model_starts_from_its_molecule_without_hydrogens(alanine, alanine_pdb):
    source, notes = write_records(list_heavy_records(Path(alanine_pdb).read_text())), []
    model = for_structure(alanine, source, on_note=notes.append)
    assert notes == ["Added 12 hydrogens for pH 7"]
    expected = for_structure(alanine, alanine_pdb)
    np.testing.assert_allclose(model.starts[0], expected.starts[0], atol=0.15)


def test_a_model_recognizes_its_molecule_in_another_atom_order(alanine):
    structure = prepare(None, "alanine.pdb", sequence="A", caps=True)
    assert structure.molecule.names != alanine.mapping.molecule.names
    assert for_structure(alanine, "alanine.pdb").mapping.groups == alanine.mapping.groups


@pytest.mark.slow
@pytest.mark.parametrize("name", ["4E43.pdb", "1hvr.pdb", "5a7u.pdb", "mmcif/1BD2.cif.gz"])
def test_amber_matches_prepared_pdb_entries(amber, name):
    source = Path(pytest.importorskip("MDAnalysisTests").__file__).parent / "data" / name
    structure = prepare(source, "prepared.pdb")
    assert amber.getUnmatchedResidues(app.PDBFile("prepared.pdb").topology) == []
    assert load_structure("prepared.pdb").notes == ()
    lengths = np.linalg.norm(np.subtract(*structure.positions[structure.bonds]), axis=1)
    assert lengths.max() < 2.2
