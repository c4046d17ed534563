"""MOL2, SDF and XYZ files as other programs write them, against the molecules that they encode."""

import gzip
import re

import numpy as np
import pytest
from ase.units import Bohr
from ligands import create_molecule
from rdkit import Chem

from cgplugin.chemistry.inputs import PERCEIVED_CHARGE_NOTE, to_structure
from cgplugin.chemistry.records import read_records
from cgplugin.errors import InputError
from cgplugin.io.libraries import read_library
from cgplugin.io.subsets import get_subset_suffix, write_subset

ION = "ClCC(=O)[O-]"
MOL = "ion" + Chem.MolToMolBlock(create_molecule(ION))
XYZ = Chem.MolToXYZBlock(create_molecule("ClCCO"))


@pytest.fixture
def read_structures(tmp_path):
    def read(suffix, text, charge=None):
        (path := tmp_path / f"in{suffix}").write_text(text, "utf-8")
        return [to_structure(record.parse(), charge) for record in read_records(path)]

    return read


def assert_same_molecule(structure, smiles):
    molecule = create_molecule(smiles)
    assert structure.numbers.tolist() == [atom.GetAtomicNum() for atom in molecule.GetAtoms()]
    expected = [Chem.GetFormalCharge(f) for f in Chem.GetMolFrags(molecule, asMols=True)]
    assert structure.fragment_charges.tolist() == expected
    positions = molecule.GetConformer().GetPositions()
    np.testing.assert_allclose(structure.positions, positions, atol=1e-3)


def format_mol2(smiles, types="", names="", charges=None, bond_type=None, sections=""):
    """Write Corina's conventions by default, with O.co2 and ar in all oxo anions and nitro."""
    molecule = create_molecule(smiles)
    pattern = Chem.MolFromSmarts("[OX1]~*~[OX1]")
    oxygens = {match[0] for match in molecule.GetSubstructMatches(pattern, uniquify=False)}
    symbols = [atom.GetSymbol() for atom in molecule.GetAtoms()]
    columns = (
        names.split() or [f"{symbol}{n}" for n, symbol in enumerate(symbols, 1)],
        molecule.GetConformer().GetPositions(),
        types.split() or ["O.co2" if n in oxygens else symbol for n, symbol in enumerate(symbols)],
        np.zeros(len(symbols)) if charges is None else np.resize(charges, len(symbols)),
    )
    text = f"@<TRIPOS>MOLECULE\nm\n{len(symbols)}\nSMALL\nUSER_CHARGES\n@<TRIPOS>ATOM\n"
    for n, (name, (x, y, z), atom_type, charge) in enumerate(zip(*columns, strict=True), 1):
        text += f"{n} {name} {x:.4f} {y:.4f} {z:.4f} {atom_type} 1 LIG {charge}\n"
    text += f"{sections}@<TRIPOS>BOND\n"
    for n, bond in enumerate(molecule.GetBonds(), 1):
        first, second = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
        is_aromatic = bond.GetIsAromatic() or oxygens & {first, second}
        order = "ar" if is_aromatic else int(bond.GetBondTypeAsDouble())
        text += f"{n} {first + 1} {second + 1} {bond_type or order}\n"
    return text


@pytest.mark.parametrize(
    ("types", "names"),
    [
        ("Cl C.ar C.ar N.pl3 C.ar C.ar O.3 H H H H", ""),
        ("CL C.ar C.ar N.pl3 C.ar C.ar O.3 H H H H", "CL CA CD NE CL CO OS HG HE HO HF"),
        ("cl cc cd na cd cc oh h4 hn h4 ho", ""),
        ("Cl CA CR NA CO CD OS HA H HS HO", ""),
        ("CL CA CR NA CO CD OS HA H HS HO", "CL CA CD NE CL CO OS HG HE HO HF"),
        ("Cl C* 2C N* Cg Cm Os Hc Hp H1 Ho", ""),
        ("CLGR1 CG2R51 CG2R51 NG2R51 CG2R51 CG2R51 OG311 HGR52 HGP1 HGR52 HGP1", ""),
        ("DU DU DU DU DU DU DU DU DU DU DU", ""),
        ("opls_1 opls_2 3 4 5 6 7 8 9 10 11", ""),
    ],
)
def test_mol2_atom_types_of_any_force_field_give_the_elements(read_structures, types, names):
    (structure,) = read_structures(".mol2", format_mol2("Clc1c[nH]cc1O", types, names))
    assert_same_molecule(structure, "Clc1c[nH]cc1O")


GROUPS = [
    "C[NH3+]",
    "CC(=O)[O-]",
    "CS(=O)(=O)[O-]",
    "COP(=O)(O)[O-]",
    "COP(=O)([O-])[O-]",
    "CC(N)=[NH2+]",
    "NC(N)=[NH2+]",
    "c1cc[nH+]cc1",
    "c1c[nH+]c[nH]1",
    "C[S+](C)C",
    "CS(C)(=O)=O",
    "CS(=O)[O-]",
    "O=[N+]([O-])c1ccccc1",
    "O=[N+]([O-])CC([N+](=O)[O-])[NH3+]",
    "[O-][n+]1ccccc1C(=O)[O-]",
    "[NH3+]CC(=O)[O-]",
    "[NH3+]CC[NH3+]",
    "C[NH3+].[Cl-]",
]


@pytest.mark.parametrize("smiles", GROUPS)
@pytest.mark.parametrize("bond_type", [None, "1"])
@pytest.mark.parametrize("charges", [None, [0.1, -0.1] + [0] * 30, [0.3] + [0] * 30])
def test_mol2_without_valid_charges_gets_them_from_its_bonds(
    read_structures, smiles, bond_type, charges
):
    (structure,) = read_structures(".mol2", format_mol2(smiles, "", "", charges, bond_type))
    assert_same_molecule(structure, smiles)
    assert PERCEIVED_CHARGE_NOTE in structure.notes or not structure.charge


@pytest.mark.parametrize("smiles", ["Nc1ccnnc1[O-]", "Cc1nn[n-]n1", "CS(=O)(=O)[N-]C"])
def test_conjugated_anion_needs_its_charge_only_if_mol2_contradicts_it(read_structures, smiles):
    assert_same_molecule(read_structures(".mol2", format_mol2(smiles))[0], smiles)
    text = format_mol2(smiles, charges=[0.1, -0.1] + [0] * 30)  # as for a radical
    with pytest.raises(InputError, match=r"radical.*set `charge`"):
        read_structures(".mol2", text)
    assert_same_molecule(read_structures(".mol2", text, -1)[0], smiles)


@pytest.mark.parametrize("smiles", ["[O-]c1ccc([O-])cc1", "O=C1C=CC(=O)C=C1"])
def test_mol2_bond_types_distinguish_a_dianion_from_its_quinone(read_structures, smiles):
    assert_same_molecule(read_structures(".mol2", format_mol2(smiles))[0], smiles)


def test_mol2_charge_is_not_guessed_or_overridden(read_structures):
    with pytest.raises(InputError, match="lacks hydrogens"):
        read_structures(".mol2", format_mol2("CC[O-]"))
    with pytest.raises(InputError, match="set `charge`"):  # the cation has the same bond table
        read_structures(".mol2", format_mol2("N#Cc1cnc(=S)n2[n-]nnc12"))
    with pytest.raises(InputError, match="odd number of electrons"):
        read_structures(".mol2", format_mol2("C[NH3+]"), 0)
    attributes = "@<TRIPOS>UNITY_ATOM_ATTR\n3 1\ncharge -1\n"
    (structure,) = read_structures(".mol2", format_mol2("CC[O-]", sections=attributes))
    assert (structure.charge, structure.notes) == (-1, ())


def test_charge_of_a_mol2_lone_pair_counts_for_its_atom(read_structures):
    site = "8 LP1 3.0 0.0 0.0 LPH 1 LIG -0.4\n"
    text = format_mol2(ION, charges=[-0.6] + [0] * 6, sections=site).replace("\n7\n", "\n8\n")
    (structure,) = read_structures(".mol2", text)
    assert_same_molecule(structure, ION)
    assert structure.notes == ()


def transform_lines(text, transform, start=0):
    lines = text.splitlines()
    return "\n".join([*lines[:start], *map(transform, lines[start:]), ""])


GAUSSVIEW = re.sub(r"M  .*\n", "", MOL).replace("999 V2000", "  0    0")
MOL_DIALECTS = {
    "blank lines": transform_lines(MOL, lambda line: line + "\n", 3),
    "tabs": transform_lines(MOL, lambda line: "\t".join(line.split()), 3),
    "indented": transform_lines(MOL, lambda line: " " + line, 3),
    "shifted atoms": re.sub(r"(?m)^(?=.{5}\.\d{4})", " ", MOL),
    "short atom lines": re.sub(r"(\.\d{4} [A-Za-z]+) .*", r"\1", MOL),
    "upper case": MOL.replace("Cl", "CL").replace("V2000", "v2000"),
    "no header": MOL.split("\n", 3)[3],
    "data without M  END": MOL.replace("M  END", "> <id>\n7\n"),
    "GaussView": GAUSSVIEW,
    "GaussView after a blank line": "\n" + GAUSSVIEW,
    "aromatic carboxylate": re.sub(r"(?m)^(  3  [45])  .", r"\1  4", GAUSSVIEW),
    "V3000": transform_lines(Chem.MolToV3KMolBlock(create_molecule(ION)), lambda s: s + "\n", 3),
}


@pytest.mark.parametrize("dialect", MOL_DIALECTS)
def test_sdf_dialects_give_the_same_molecule(read_structures, dialect):
    first, second = read_structures(".sdf", 2 * (MOL_DIALECTS[dialect] + "$$$$\n"))
    assert_same_molecule(first, ION)
    assert_same_molecule(second, ION)


def test_sdf_without_its_formal_charge_gets_it_from_the_bonds(read_structures):
    text = re.sub(r"M  CHG.*\n", "", Chem.MolToMolBlock(create_molecule("C[NH3+]")))
    assert_same_molecule(read_structures(".sdf", text)[0], "C[NH3+]")


def test_concatenated_mol_files_are_separate_records(read_structures):
    assert len(read_structures(".sdf", 3 * MOL)) == 3
    assert len(read_structures(".sdf", f"{MOL}> <scaffold>\n{MOL}\n$$$$\n")) == 1


@pytest.mark.parametrize("line_count", [3, 4, 8, 11, 15])
def test_truncated_sdf_is_rejected(read_structures, line_count):
    with pytest.raises(InputError, match="complete V2000"):
        read_structures(".sdf", "\n".join(MOL.split("\n")[:line_count]))


def format_xyz(row_format, header="9\n\n", trailer="", scale=1.0, labels=""):
    molecule = create_molecule("ClCCO")
    positions = scale * molecule.GetConformer().GetPositions()
    labels = labels.split() or [atom.GetSymbol() for atom in molecule.GetAtoms()]
    rows = (
        row_format.format(*position, label=label, index=n + 1, number=atom.GetAtomicNum()) + "\n"
        for n, (position, label, atom) in enumerate(
            zip(positions, labels, molecule.GetAtoms(), strict=True)
        )
    )
    return header + "".join(rows) + trailer


ROW, EXPONENT_ROW = "{label} {:.6f} {:.6f} {:.6f}", "{label} {:.6E} {:.6E} {:.6E}"
XYZ_DIALECTS = {
    "QM9": format_xyz(
        ROW + "\t-0.1", "9\ngdb 1\t1.0\t2.0\n", "250.0 410.0 570.0 730.0\nCCO\tCCO\n"
    ),
    "Mathematica": format_xyz(EXPONENT_ROW).replace("E", "*^"),
    "Fortran": format_xyz(EXPONENT_ROW).replace("E", "D"),
    "no comment": format_xyz(ROW, "9\n"),
    "no header": format_xyz(ROW, ""),
    "text after the count": format_xyz(ROW, "9 atoms\n\n"),
    "numeric comment": format_xyz(ROW, "9\n1 -154.2 0.0 0.1\n"),
    "commas": format_xyz("{label}, {:.6f},{:.6f},{:.6f}"),
    "GAMESS": format_xyz("{label} {number}.0 {:.6f} {:.6f} {:.6f}"),
    "Tinker": format_xyz("{index} " + ROW + " 501 1 2", "9 title\n"),
    "atom names": format_xyz(ROW, labels="CL1 CA CD OS HG1 HG2 HE1 HF HO"),
    "bohr": format_xyz(ROW, "9\nunits=bohr\n", scale=1 / Bohr),
    "bohr in words": format_xyz(ROW, "9\nCoordinates in Bohr\n", scale=1 / Bohr),
    "gradient in bohr": format_xyz(ROW, "9\ngnorm: 0.001 Eh/bohr\n"),
    "zero lattice": format_xyz(ROW, '9\nLattice="0 0 0 0 0 0 0 0 0"\n'),
}


@pytest.mark.parametrize("dialect", XYZ_DIALECTS)
def test_xyz_dialects_give_the_same_molecule(read_structures, dialect):
    (structure,) = read_structures(".xyz", XYZ_DIALECTS[dialect])
    assert_same_molecule(structure, "ClCCO")


def test_upper_case_symbols_of_unbonded_atoms_are_not_atom_names(tmp_path):
    (tmp_path / "in.xyz").write_text(format_xyz(ROW, "12\n\n", "NE 9 0 0\nCS 0 9 0\nPB 0 0 9"))
    assert read_records(tmp_path / "in.xyz")[0].parse().numbers[9:].tolist() == [10, 55, 82]


def test_pdb_without_element_column_tells_chlorine_from_carbon(read_structures):
    lines = re.findall("HETATM.*", Chem.MolToPDBBlock(create_molecule("ClCCO")))
    names = ["Cl0A", " CL ", "CA  ", " OS ", "HG11", "HG12", "1HE ", " H  ", "HO  "]
    text = "".join(f"{s[:12]}{name}{s[16:54]}\n" for s, name in zip(lines, names, strict=True))
    assert_same_molecule(read_structures(".pdb", text)[0], "ClCCO")


def test_charge_below_the_xyz_atoms_is_read(read_structures):
    text = Chem.MolToXYZBlock(create_molecule(ION)) + "$chrg -1\n"
    assert_same_molecule(read_structures(".xyz", text)[0], ION)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_xyz(ROW, scale=1 / Bohr), "units=bohr"),
        (format_xyz(ROW, "8\n\n"), "8 lines.*got 9"),
        (format_xyz(ROW, "10\n\n", "CCO\n"), "10 lines.*got 9"),
        (format_xyz(ROW, "10\n1 -154.2 0.0 0.1\n"), "10 lines.*got 9"),
        (format_xyz(ROW, '9\nLattice="9 0 0 0 9 0 0 0 9"\n'), "periodic"),
        (format_xyz(ROW, labels="1 2 2 3 4 4 4 4 4"), "1 to 4 are atom types"),
        (format_xyz(ROW, labels="Cl C C Q H H H H H"), "'Q' is not an element"),
    ],
    ids=["bohr", "low count", "high count", "numeric comment", "lattice", "types", "label"],
)
def test_library_skips_an_invalid_xyz_frame_and_names_the_cause(tmp_path, text, message):
    (tmp_path / "in.xyz").write_text(XYZ + text + XYZ)
    library = read_library(tmp_path / "in.xyz")
    assert [entry.number for entry in library.entries] == [1, 3]
    assert re.search(message, library.failures[0])


@pytest.mark.parametrize(
    ("suffix", "header", "record"),
    [
        (".sdf", "", MOL + "$$$$\n"),
        (".mol2", "", format_mol2(ION)),
        (".xyz", "", XYZ),
        (".pdb", "", "".join(re.findall("HETATM.*\n", Chem.MolToPDBBlock(create_molecule("CO"))))),
        (".smi", "", "CO methanol\n"),
        (".csv", "id;smiles;comment\n", '7;CO;"two\nlines"\n'),
    ],
    ids=["sdf", "mol2", "xyz", "pdb", "smi", "csv"],
)
def test_subset_of_a_gzipped_library_has_the_original_records(tmp_path, suffix, header, record):
    record += "END\n" * (suffix == ".pdb")
    (source := tmp_path / f"in{suffix}.gz").write_bytes(
        gzip.compress((header + 3 * record).encode())
    )
    entries = read_library(source).entries
    assert entries[2].name in ("in-3", "ion", "m", "methanol", "7")
    assert get_subset_suffix(source) == suffix
    write_subset(source, entries[1:], tmp_path / f"subset{suffix}")
    assert (tmp_path / f"subset{suffix}").read_text() == header + 2 * record
