"""The test of whether a PDB file's structure has all of its atoms. It needs no templates."""

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.molecule import is_liquid
from cgplugin.numerics import cells
from cgplugin.preparation.residues import MAX_LINK_LENGTH

# The numbers of heavy atoms and hydrogens of each residue, at its least protonated within a chain.
_AMINO_ACID_SIZES = {"ALA": (5, 5), "ARG": (11, 12), "ASN": (8, 6), "ASP": (8, 4), "CYS": (6, 4)}
_AMINO_ACID_SIZES |= {"GLN": (9, 8), "GLU": (9, 6), "GLY": (4, 3), "HIS": (10, 7), "ILE": (8, 11)}
_AMINO_ACID_SIZES |= {"LEU": (8, 11), "LYS": (9, 12), "MET": (8, 9), "PHE": (11, 9), "PRO": (7, 7)}
_AMINO_ACID_SIZES |= {"SER": (6, 5), "THR": (7, 7), "TRP": (14, 10), "TYR": (12, 8), "VAL": (7, 9)}
_RESIDUE_SIZES = _AMINO_ACID_SIZES | {"ACE": (3, 3), "NME": (2, 4), "NH2": (1, 2), "HOH": (1, 2)}
# A nucleotide at the 5' end has no phosphate.
_RESIDUE_SIZES |= {"DA": (18, 11), "DC": (16, 11), "DG": (19, 11), "DT": (17, 12)}
_RESIDUE_SIZES |= {"A": (19, 11), "C": (17, 11), "G": (20, 11), "U": (17, 10)}


def has_standard_residues(structure: Structure) -> bool:
    """Return whether `structure` has a standard amino acid or nucleotide, a cap, or water."""
    return not _RESIDUE_SIZES.keys().isdisjoint(structure.molecule.residue_names)


def is_complete(structure: Structure) -> bool:
    """Return whether no residue lacks atoms, no terminus is open and no chain is broken.

    Any protonation state is complete, and so is an unknown residue that has hydrogens.
    """
    molecule, numbers = structure.molecule, structure.numbers
    residues, residue_names = np.array(molecule.residues), molecule.residue_names
    sizes, hydrogen_counts, carbon_counts = (
        np.bincount(residues, mask)[residues] for mask in (numbers > 1, numbers == 1, numbers == 6)
    )
    expected = np.array([_RESIDUE_SIZES.get(name, (0, 0)) for name in residue_names])
    if (np.column_stack([sizes, hydrogen_counts]) < expected).any():
        return False
    first, second = structure.bonds
    vectors = structure.positions[first] - structure.positions[second]
    lengths = np.linalg.norm(cells.apply_minimum_image(vectors, structure.cell), axis=1)
    is_backbone = np.isin(molecule.names, ["N", "C"]) & np.isin(residue_names, [*_AMINO_ACID_SIZES])
    degrees = np.bincount(structure.bonds.ravel(), minlength=len(numbers))
    is_triatomic = (sizes == 3) & (carbon_counts == 1) & (degrees == 2)  # such as CO2
    lacks_hydrogens = (numbers == 6) & (degrees < 3) & (hydrogen_counts == 0) & ~is_triatomic
    if 1 in numbers and structure.cell is not None and is_liquid(molecule.masses, structure.cell):
        lacks_hydrogens[:] = False  # a simulation box may have united atoms
    is_bridge = is_backbone[first] & is_backbone[second] & (lengths > MAX_LINK_LENGTH)
    return not (is_bridge.any() or (lacks_hydrogens | (is_backbone & (degrees < 3))).any())
