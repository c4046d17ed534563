"""Choice of a stereoisomer where the input specifies none, and stereo perception from 3D."""

import numpy as np
from rdkit import Chem, rdBase

from cgplugin.chemistry import conformers

CHOICE_NOTE_PREFIX = "chose the stereoisomer "
_DOUBLE_BOND = Chem.MolFromSmarts("*=*")


def has_unspecified_stereo(molecule: Chem.Mol) -> bool:
    """Return whether a stereocenter or a stereogenic double bond lacks a configuration."""
    elements = Chem.FindPotentialStereo(Chem.AddHs(molecule))
    return any(element.specified != Chem.StereoSpecified.Specified for element in elements)


def embed_canonically(molecule: Chem.Mol) -> Chem.Mol:
    """Return `conformers.embed(molecule)`, with the stereochemistry of its conformer assigned.

    The atoms are embedded in canonical order, so that every SMILES of one molecule gives the same
    stereoisomer.
    """
    complete = Chem.AddHs(molecule)
    unmapped = Chem.Mol(complete)
    for atom in unmapped.GetAtoms():
        atom.SetAtomMapNum(0)
    settings = Chem.SmilesParserParams()
    settings.removeHs = False
    with rdBase.BlockLogs():
        canonical = Chem.MolFromSmiles(Chem.MolToSmiles(unmapped), settings)
    output_order = list(unmapped.GetPropsAsDict(True, True)["_smilesAtomOutputOrder"])
    positions = conformers.embed(canonical).GetConformer().GetPositions()
    return assign_stereo(complete, positions[np.argsort(output_order)])


def assign_stereo(molecule: Chem.Mol, positions: np.ndarray) -> Chem.Mol:
    """Return a copy with the conformer `positions` (N, 3) and the stereochemistry that it has."""
    copy = conformers.copy_with_conformer(molecule, positions)
    for pair in copy.GetSubstructMatches(_DOUBLE_BOND):  # RDKit would keep "either" configurations
        bond = copy.GetBondBetweenAtoms(*pair)
        bond.SetStereo(Chem.BondStereo.STEREONONE)
        bond.SetBondDir(Chem.BondDir.NONE)
    Chem.AssignStereochemistryFrom3D(copy)
    return copy


def format_smiles(molecule: Chem.Mol) -> str:
    """Return the canonical isomeric SMILES, with implicit hydrogens."""
    with rdBase.BlockLogs():
        return Chem.MolToSmiles(Chem.RemoveHs(molecule))
