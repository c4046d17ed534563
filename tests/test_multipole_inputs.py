"""Completion and validation of the multipole model's input."""

import numpy as np
import pytest
from ase import Atoms
from ligands import PARACETAMOL, create_atoms, create_molecule, load_bundled_labels
from numpy.testing import assert_allclose
from rdkit import Chem
from rdkit.Chem import rdDepictor

from cgplugin.chemistry.conformers import copy_with_conformer
from cgplugin.chemistry.inputs import to_structure
from cgplugin.errors import InputError


def create_modified_atoms(smiles, atom_count=None, scale=1.0, **info):
    atoms = create_atoms(smiles)
    atoms.info |= info
    atoms.positions *= scale
    return atoms if atom_count is None else atoms[:atom_count]


def create_2d_molecule(smiles):
    molecule = create_molecule(smiles)
    rdDepictor.Compute2DCoords(molecule)
    return molecule


def create_2d_atoms(smiles, scale=1.0):
    atoms = create_atoms(smiles)
    atoms.positions = scale * create_2d_molecule(smiles).GetConformer().GetPositions()
    return atoms


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("CCBr", "element Br"),
        ("CC(=O)[O-].[Na+]", "element Na"),
        ("C*", "dummy atom"),
        ("[CH3]", "radical"),
        ("[CH2]", "radical"),
        ("O=O", "triplet"),
        ("[O-]C(=O)C(=O)[O-]", "charge -2, outside the trained range"),
        ("C1CC", "not a SMILES"),
        ("CN(C)(C)C", "formal charges"),
        ("FS(F)(F)(F)(F)c1ccccc1", "hypervalent; provide a 3D structure"),
        ("C" * 120, "up to 300"),
        (None, "NoneType"),
        (Atoms(), "no atoms"),
        (Atoms("H2O", [(0, 0, 0), (0, 0, np.nan), (1, 0, 0)]), "finite"),
        (Atoms("H2", [(0, 0, 0), (0, 0, 0.74)], cell=[9] * 3, pbc=True), "periodic"),
        (create_atoms("O") + create_atoms("O"), r"atom 1 \(O\) and atom 4 \(O\) overlap"),
        (create_modified_atoms("CO", scale=0.1), "overlap"),
        (create_modified_atoms("CO", scale=1.89), "bond is broken"),
        (create_modified_atoms("CC(=O)[O-]", charge=0), "odd number of electrons"),
        (create_modified_atoms("CC(=O)[O-]", charge=1), "another charge"),
        (create_modified_atoms("[O-]C(=O)c1ccccc1C(=O)[O-]", charge=0), "another charge"),
        (create_modified_atoms("[NH3+]CC[NH3+]", charge=0), "another charge"),
        (create_modified_atoms("O", charge=0.5), "whole number"),
        (create_modified_atoms("O", multiplicity=3), "radical"),
        (create_modified_atoms("C[NH3+].[Cl-]"), "ambiguous.*set_initial_charges"),
        (create_modified_atoms("c1ccccc1", atom_count=6), "hydrogens are missing"),
        (create_modified_atoms("CO", atom_count=2), "hydrogens are missing"),
        (create_modified_atoms("CC", atom_count=7), "lacks hydrogens"),
        (create_modified_atoms("O", atom_count=1), "hydrogens are missing"),
        (create_atoms("OCCO")[[0, 1, 2, 3, 5, 6, 7, 8]], "hydrogens are missing"),
        (create_atoms("CC")[[0, 1, 2, 3, 5, 6]], "hydrogens are missing"),
        (create_2d_atoms(PARACETAMOL), "2D"),
        (create_2d_atoms("c1ccccc1", 0.92), "2D"),
        (create_2d_atoms("CC", 0.8), "2D"),
        (
            copy_with_conformer(create_molecule("CO"), 1.89 * create_atoms("CO").positions),
            "too far apart",
        ),
    ],
)
def test_invalid_input_error_names_the_cause(predictor, source, cause, capfd):
    with pytest.raises(InputError, match=cause):
        predictor.predict(source)
    assert capfd.readouterr() == ("", "")


def test_inconsistent_charges_are_rejected(predictor):
    atoms = create_atoms("CC(=O)[O-]", formal_charges=True)
    atoms.info["charge"] = 1
    with pytest.raises(InputError, match="given as 1, but the atoms' charges add up to -1"):
        predictor.predict(atoms)
    with pytest.raises(InputError, match="given as 1, but the input has 0"):
        predictor.predict("CO", charge=1)
    with pytest.raises(InputError, match=r"molecules\[1\]: the element P"):
        predictor.predict_many(["O", "P"])
    with pytest.raises(InputError, match="got one molecule"):
        predictor.predict_many("CO")


def test_unambiguous_total_charge_is_distributed_to_fragments():
    assert to_structure(create_atoms("O.CC(=O)[O-]")).fragment_charges.tolist() == [0, -1]
    assert to_structure(create_atoms("O.O")).fragment_charges.tolist() == [0, 0]


def test_all_labeled_molecules_are_accepted_without_bond_orders():
    for example in load_bundled_labels("labels")[159:]:  # the first are deliberately distorted
        expected = example.structure
        actual = to_structure(Atoms(expected.numbers, expected.positions), expected.charge)
        assert actual.fragment_charges.tolist() == [expected.charge]


def test_hydrogens_and_conformers_are_generated_with_notes():
    assert to_structure("[H]OC").numbers.tolist() == [1, 8, 6, 1, 1, 1]
    assert to_structure("CO").notes == ("added hydrogens", "made a 3D conformer")
    assert to_structure(create_2d_molecule("CO")).notes == ("made a 3D conformer",)
    assert to_structure(create_molecule("c1ccccc1")).notes == ()
    heavy = Chem.RemoveHs(create_molecule(PARACETAMOL))
    completed = to_structure(heavy)
    assert (completed.notes, len(completed), heavy.GetNumAtoms()) == (("added hydrogens",), 20, 11)
    assert_allclose(completed.positions[:11], heavy.GetConformer().GetPositions())


@pytest.mark.parametrize("smiles", ["C[C@H](N)O", "C[C@@H](N)O", "F/C=C/F", r"F/C=C\F"])
def test_conformer_has_the_specified_stereochemistry(smiles):
    conformer = Chem.Mol(to_structure(smiles).lewis)
    Chem.AssignStereochemistryFrom3D(conformer)
    assert Chem.MolToSmiles(Chem.RemoveHs(conformer)) == Chem.CanonSmiles(smiles)


@pytest.mark.parametrize(("smiles", "measured"), [("O=C=O", 1.16), ("N#N", 1.10), ("Cl", 1.27)])
def test_molecules_without_mmff94_parameters_get_measured_bond_lengths(smiles, measured):
    first, second = to_structure(smiles).positions[:2]
    assert np.linalg.norm(first - second) == pytest.approx(measured, abs=0.05)
