"""Masses of united atoms, from the geometry of a file that has no masses."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from ase.data import atomic_masses

from cgplugin.molecule import Molecule
from cgplugin.numerics import cells
from cgplugin.numerics.graphs import build_adjacency_lists

_MAX_BOND_LENGTH = 2.2  # Å; a longer bond passes through unselected atoms
_MAX_COPIES = 15  # of an atom, whose median geometry suppresses thermal noise


def add_implicit_hydrogen_masses(
    molecule: Molecule, is_complete: np.ndarray, positions: np.ndarray, cell: np.ndarray | None
) -> Molecule:
    """Add the mass of the hydrogens that the bonds of a carbon imply, as in GROMOS or TraPPE.

    This applies to the atoms (N,) whose residue `is_complete` and has no aliphatic hydrogen.
    `positions` (N, 3) are in Å.
    """
    numbers, residues = np.array(molecule.numbers), np.array(molecule.residues)
    bonds = np.array(molecule.bonds, int).reshape(-1, 2)
    degrees = np.bincount(bonds.ravel(), minlength=len(numbers))
    has_hydrogen = np.isin(np.arange(len(numbers)), bonds[(numbers[bonds] == 1).any(1)])
    is_carbon = (numbers == 6) & is_complete
    is_explicit = np.isin(residues, residues[is_carbon & has_hydrogen & (degrees == 4)])
    carbons = np.flatnonzero(is_carbon & ~is_explicit & ~has_hydrogen & (degrees < 4))
    if not len(carbons):
        return molecule
    neighbors = build_adjacency_lists(len(numbers), molecule.bonds)
    first_atoms = np.unique(residues, return_index=True)[1]
    copies = defaultdict(list)
    for atom in carbons.tolist():
        offset, name = atom - first_atoms[residues[atom]], molecule.names[atom]
        copies[molecule.residue_names[atom], name, offset, degrees[atom]].append(atom)
    counts = np.zeros(len(numbers))
    for atoms in copies.values():
        sample = atoms[:_MAX_COPIES]
        vectors = np.array([positions[neighbors[atom]] - positions[atom] for atom in sample])
        counts[atoms] = _count_hydrogens(cells.apply_minimum_image(vectors, cell))
    if not counts.any():
        return molecule
    masses = molecule.masses + counts * atomic_masses[1]
    return replace(molecule, explicit_masses=tuple(masses.tolist()))


def _count_hydrogens(vectors: np.ndarray) -> int:
    """Return a carbon's count of implicit hydrogens, from its bond vectors (copies, bonds, 3)."""
    lengths = np.linalg.norm(vectors, axis=2)
    if not lengths.size or lengths.max() > _MAX_BOND_LENGTH:
        return 0
    shortest, mean = np.median(lengths.min(1)), np.median(lengths.mean(1))
    if shortest < 1.27:  # a triple bond or a carbonyl group
        return 0
    if lengths.shape[1] == 1:
        return 3 if shortest > 1.38 else 2
    if lengths.shape[1] == 2:
        return 2 if shortest > 1.38 and mean > 1.425 else 1
    # The triple product of the directions is 0.77 for a tetrahedral atom, and 0 for a planar one.
    volume = np.median(np.abs(np.linalg.det(vectors / lengths[..., None])))
    return int(volume > 0.5 and mean > 1.45)
