"""The criteria by which several molecules without a box are one solute, a complex."""

import numpy as np
from ase.data import covalent_radii

from cgplugin.errors import InputError
from cgplugin.molecule import Molecule
from cgplugin.numerics.graphs import find_components
from cgplugin.numerics.neighbors import find_pairs_within

MAX_SOLUTE_COPIES = 9  # a species with more copies is a solvent, or a solution
_CONTACT_DISTANCE = 6.0  # Å, between atoms
_BOND_FACTOR = 1.15  # times the sum of covalent radii; hydrogen bonds are longer
_NONMETALS = (1, 5, 6, 7, 8, 9, 14, 15, 16, 17, 34, 35, 53)


def is_solute(molecule: Molecule) -> bool:
    """Return whether `molecule` is one molecule, or few enough for a complex, without water."""
    species = molecule.species_atom_indices
    if sum(map(len, species)) == 1:
        return True
    formulas = (sorted(filter(None, (molecule.numbers[a] for a in c[0]))) for c in species)
    return max(map(len, species)) <= MAX_SOLUTE_COPIES and [1, 1, 8] not in formulas


def check_solute(molecule: Molecule, positions: np.ndarray) -> None:
    """Raise `InputError` unless a system without a box is one molecule or one complex.

    The molecules of a complex are in contact at `positions` (N, 3) in Å, but not so close that a
    bond is missing. Contact is not tested for particles without hydrogens, which may be beads.
    """
    components = sorted(find_components(len(molecule), molecule.bonds), key=len)
    if len(components) == 1:
        return
    label = molecule.format_atom_label
    prefix = f"the structure has {len(components)} disconnected pieces and no box"
    if not is_solute(molecule):
        raise InputError(
            f"{prefix}, the smallest at {label(components[0][0])}; keep one molecule or complex "
            "without solvent, add missing bonds as CONECT records, and check the units"
        )
    indices, numbers = np.empty(len(molecule), int), np.array(molecule.numbers)
    for index, atoms in enumerate(components):
        indices[list(atoms)] = index
    pairs, distances = find_pairs_within(positions, _CONTACT_DISTANCE)
    is_intermolecular = indices[pairs[0]] != indices[pairs[1]]
    pairs, distances = pairs.T[is_intermolecular], distances[is_intermolecular]
    is_bonded = distances < _BOND_FACTOR * covalent_radii[numbers[pairs]].sum(1)
    for index in np.flatnonzero(is_bonded & np.isin(numbers[pairs], _NONMETALS).all(1)).tolist():
        raise InputError(
            f"{prefix}, but {' and '.join(map(label, pairs[index]))} are only "
            f"{distances[index]:.2f} Å apart; add missing bonds as CONECT records, and check the "
            "units"
        )
    clusters = find_components(len(components), np.unique(indices[pairs], axis=0).tolist())
    if len(clusters) > 1 and 1 in molecule.numbers:
        raise InputError(
            f"{prefix}, and the one at {label(components[min(clusters, key=len)[0]][0])} is over "
            f"{_CONTACT_DISTANCE:g} Å from the rest; keep one molecule or complex, and check the "
            "units"
        )
