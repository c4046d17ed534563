"""`cgplugin multipoles`: the files that it reads and writes."""

import io
import json
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.io.cube import read_cube
from ligands import PARACETAMOL, create_atoms, create_molecule
from numpy.testing import assert_allclose
from rdkit import Chem

from cgplugin.chemistry import parsers
from cgplugin.electrostatics.export import multipole_files, workflow
from cgplugin.errors import InputError

ION = "ClCC(=O)[O-]"


def format_mol2(types, charges):
    rows = [
        f"{n} X{n} {x:.4f} {y:.4f} {z:.4f} {atom_type} 1 LIG {charge}\n"
        for n, ((x, y, z), atom_type, charge) in enumerate(
            zip(create_atoms(ION).positions, types.split(), charges, strict=True), 1
        )
    ]
    header = "# a comment\n@<TRIPOS>MOLECULE\nion\n7 0\nSMALL\nUSER_CHARGES\n\n@<TRIPOS>ATOM\n"
    return header + "".join(rows) + "@<TRIPOS>BOND\n"


def format_xyz(comment):
    return Chem.MolToXYZBlock(create_molecule(ION)).replace("7\n", f"7\n{comment}", 1)


def read_molecules(name="out.json"):
    return json.loads(Path(name).read_text("utf-8"))["molecules"]


FILES = {
    "a.sdf": Chem.MolToMolBlock(create_molecule(ION)) + "$$$$\n",
    "b.mol": Chem.MolToV3KMolBlock(create_molecule(ION)),
    "c.pdb": Chem.MolToPDBBlock(create_molecule(ION)),
    "d.xyz": format_xyz("charge=-1"),
    "e.xyz": format_xyz("Bob's anion, Charge: -1").replace("Cl", "CL"),
    "f.XYZ": format_xyz("-1 1").replace("Cl", "17"),
    "g.mol2": format_mol2("Cl C.3 C.2 O.co2 O.co2 H H", [0] * 7),
    "h.mol2": format_mol2("cl c3 c o o h1 h1", [-0.3, 0, 0.9, -0.8, -0.801, 0, 0]),
    "i.smi": f"SMILES name\n# a comment\n{ION}\tthe ion\n",
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_prediction_with_bom_and_crlf(cli, predictor, name):
    Path(name).write_text(FILES[name] + "\n\n", "utf-8-sig", newline="\r\n")
    assert cli(f"multipoles {name} -o out.json")[::2] == (0, "")
    (actual,), expected = read_molecules(), predictor.predict(create_molecule(ION))
    assert (actual["charge"], "".join(actual["symbols"])) == (-1, "ClCCOOHH")
    assert_allclose(actual["charges"], expected.charges, atol=1e-3)
    assert_allclose(actual["octupoles"], expected.octupoles, atol=1e-3)


def test_smiles_input_gives_notes_and_a_picture(cli):
    status, output, _ = cli(f"multipoles {PARACETAMOL} -o out.json --picture out.png")
    assert status == 0
    assert "added hydrogens" in output
    assert read_molecules()[0]["notes"] == ["added hydrogens", "made a 3D conformer"]
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_extended_xyz_is_read_by_ase_and_by_cgplugin(cli, predictor):
    name = 'a "salt" \\ charge=3 $x$'
    Path("in.smi").write_text(f"C[NH3+].[Cl-] {name}\nO\n")
    assert cli("multipoles in.smi -o out.extxyz")[0] == 0
    salt, expected = ase.io.read("out.extxyz", 0), predictor.predict("C[NH3+].[Cl-]")
    assert salt.info["name"] == name
    assert_allclose(salt.get_charges(), expected.charges, atol=1e-5)
    assert_allclose(salt.arrays["quadrupoles"][:, 4], expected.quadrupoles[:, 1, 2], atol=1e-5)
    assert cli("multipoles out.extxyz -o out.json")[::2] == (0, "")
    assert [actual["name"] for actual in read_molecules()] == [name, "O"]


@pytest.mark.parametrize("name", ["", "0042", "1e5", "T", "1, 2", ",", "_JSON x", "é\x01", "a b"])
def test_extended_xyz_keeps_any_name_as_text(predictor, name):
    prediction = predictor.predict(create_molecule("O"))
    renamed = replace(prediction, structure=replace(prediction.structure, name=name))
    text = multipole_files.format_extended_xyz(renamed, 7)
    info = ase.io.read(io.StringIO(text), format="extxyz").info
    assert (repr(info.get("name", "")), info["record"]) == (repr(name), 7)
    assert parsers.parse_xyz_name(text.split("\n")[1]) == name


def test_oversized_cube_is_rejected_with_its_size(predictor):
    atoms = create_atoms("O.O")
    atoms.positions[[0, 2, 3]] += 5000
    with pytest.raises(InputError, match=r"span 5,0\d\d Å.* points at a spacing of \d\d"):
        multipole_files.format_cube(predictor.predict(atoms))


def test_cube_matches_coulombs_law_in_atomic_units(cli):
    assert cli("multipoles [Cl-] -o out.cube")[0] == 0
    with Path("out.cube").open() as file:
        cube = read_cube(file)
    point = cube["origin"] + np.array([2, 5, 29]) @ cube["spacing"]
    distance_in_bohr = np.linalg.norm(point - cube["atoms"].positions[0]) / 0.529177
    assert cube["data"][2, 5, 29] == pytest.approx(-1 / distance_in_bohr, rel=1e-4)


@pytest.mark.parametrize("uses_pool", [False, True])
def test_invalid_records_are_reported_and_valid_ones_written(cli, monkeypatch, uses_pool):
    monkeypatch.setattr(workflow, "_CHUNK_SIZE", 2)
    monkeypatch.setattr(workflow, "_POOL_START_COST", 0 if uses_pool else 99)
    names = ["CBr", "[CH3]", "O", "Cl", "N", "CO"]
    blocks = [name + Chem.MolToMolBlock(create_molecule(name)) for name in names]
    blocks[4] = blocks[4][:150] + "\n"
    Path("in.sdf").write_text("$$$$\n".join(blocks))
    status, _, errors = cli("multipoles in.sdf -o out.json")
    assert status == 1
    assert [line.split(":")[1] for line in errors.splitlines()] == [
        " record 1 (CBr)",
        " record 2 ([CH3])",
        " record 5 (N)",
    ]
    assert [(m["record"], m["name"]) for m in read_molecules()] == [(3, "O"), (4, "Cl"), (6, "CO")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.sdf -o new.json", "there is no file missing.sdf"),
        ("water -o new.json", "not a SMILES"),
        ("O -o new.docx", ".json"),
        ("O -o old.json", "--overwrite"),
        ("CBr -o old.json --overwrite", "element Br"),
        ("ion.xyz -o new.json", "--charge"),
        ("ion.xyz -o ion.xyz --overwrite", "would replace the input"),
        ("short.xyz -o new.json", "7 lines"),
        ("two.smi -o new.cube", "one molecule"),
        ("O -o new.json --model alanine-dipeptide", "give a multipole model"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_modifies_no_file(cli, arguments, message):
    files = {
        "old.json": "existing",
        "ion.xyz": format_xyz(""),
        "short.xyz": format_xyz("")[:90],
        "two.smi": "O\nN",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    status, _, errors = cli(f"multipoles {arguments}")
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_protein_gets_its_total_charge_and_bounded_atomic_charges(cli, shared):
    assert cli(f"multipoles {shared}/structures/trpcage.pdb --charge 1 -o out.json")[0] == 0
    (actual,) = read_molecules()
    assert sum(actual["charges"]) == pytest.approx(1, abs=1e-9)
    assert np.abs(actual["charges"]).max() < 1.2
