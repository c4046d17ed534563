"""Inference of bonds and constraints from coordinates."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from ase.data import covalent_radii

from cgplugin.errors import InputError
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.numerics import cells
from cgplugin.numerics.geometry import compute_distances
from cgplugin.numerics.graphs import Bond

# In Å beyond the sum of covalent radii. It admits hot bonds, but no short hydrogen bonds.
BOND_TOLERANCE = 0.4
_COVALENT_ELEMENTS = (1, 5, 6, 7, 8, 9, 14, 15, 16, 17, 34, 35, 53)  # metals remain ions
_MAX_DEGREES = {5: 4, 6: 4, 7: 4, 8: 2, 9: 1, 14: 4, 15: 4, 16: 4, 17: 1, 34: 2, 35: 1, 53: 1}
_MIN_BOND_LENGTH, _MAX_BOND_LENGTH = 0.5, 3.2  # Å
_CHAIN_LINKS = ({"C", "N"}, {"O3'", "P"})  # the names of the atoms between residues
_MAX_ALPHA_CARBON_DISTANCE = 4.3  # Å, between consecutive residues
_MAX_CONSTRAINT_DEVIATION = 0.004  # Å of standard deviation; a flexible bond has 0.03


def find_covalent_pairs(
    radii: np.ndarray, positions: np.ndarray, cell: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs (2, P) within their `radii` plus `BOND_TOLERANCE`, and their distances.

    All lengths are in Å. With a `cell` (3, 3), distances are those of the minimum image.
    """
    if not np.isfinite(positions).all():
        raise InputError("a coordinate is not a finite number")
    cutoff = 2 * radii.max() + BOND_TOLERANCE
    if cell is None:
        from cgplugin.numerics.neighbors import find_pairs_within  # loads scipy.spatial

        pairs, distances = find_pairs_within(positions, cutoff)
    else:
        from cgplugin.numerics.cell_list import PairSearch, create_empty_rules  # loads Numba

        pairs = PairSearch(create_empty_rules(len(radii)))(positions, cell, cutoff)[:, :2].T
        distances = _compute_lengths(positions, cell, pairs.T)
    is_bonded = distances < radii[pairs].sum(axis=0) + BOND_TOLERANCE
    return pairs[:, is_bonded], distances[is_bonded]


def has_placeholder_coordinates(positions: np.ndarray) -> bool:
    """Return whether most `positions` (N, 3) coincide, which makes a pair search quadratic."""
    return 2 * len(np.unique(positions @ [1, np.e, np.pi])) <= len(positions)


def infer_bonds(
    numbers: np.ndarray, residues: np.ndarray, positions: np.ndarray, cell: np.ndarray | None
) -> np.ndarray:
    """Return the covalent bonds (B, 2) of a system with these per-atom residue indices.

    A hydrogen bonds only to its nearest atom. Hydrogens and waters have no bonds outside their
    residues, which tolerates clashes in a badly packed cell.
    """
    atoms = np.flatnonzero(np.isin(numbers, _COVALENT_ELEMENTS))
    if not len(atoms):
        return np.empty((0, 2), int)
    pairs, lengths = find_covalent_pairs(covalent_radii[numbers[atoms]], positions[atoms], cell)
    pairs = atoms[pairs.T]
    is_water = (np.bincount(residues) == 3) & (np.bincount(residues, numbers) == 10)
    links_residues = (numbers > 1) & ~is_water[residues]
    is_allowed = (residues[pairs[:, 0]] == residues[pairs[:, 1]]) | links_residues[pairs].all(1)
    pairs, lengths = pairs[is_allowed], lengths[is_allowed, None]
    nearest_distances = np.full(len(numbers), np.inf)
    np.minimum.at(nearest_distances, pairs, lengths)
    return pairs[((numbers[pairs] > 1) | (nearest_distances[pairs] == lengths)).all(1)]


def complete_bonds(
    molecule: Molecule,
    positions: np.ndarray,
    cell: np.ndarray | None,
    has_all_bonds: bool,
    indirect_bonds: Iterable[Bond] = (),
) -> Molecule:
    """Validate the bonds against one frame (N, 3) in Å. Add missing ones unless `has_all_bonds`.

    `indirect_bonds` pass through omitted atoms, so they are added whatever their lengths.
    """
    numbers, residues = np.array(molecule.numbers), np.array(molecule.residues)
    positions = np.ascontiguousarray(positions, float)
    bonds: np.ndarray = np.array(molecule.bonds, int).reshape(-1, 2)
    indirect = np.array(list(indirect_bonds), int).reshape(-1, 2)
    if not has_all_bonds:
        bonds = remove_chain_breaks(molecule, bonds, positions, cell)
    if 1 in numbers:
        lengths = _compute_lengths(positions, cell, bonds)
        is_invalid = (lengths > _MAX_BOND_LENGTH) | (lengths < _MIN_BOND_LENGTH)
        # CONECT records are unreliable where serial numbers wrap around.
        joins_residues = residues[bonds[:, 0]] != residues[bonds[:, 1]]
        is_chain_break = is_invalid & joins_residues & (not has_all_bonds)
        _reject_bonds(molecule, bonds, lengths, is_invalid & ~is_chain_break)
        degrees = np.bincount(bonds.ravel(), minlength=len(numbers))
        is_water_constraint = ((numbers[bonds] == 1) & (degrees[bonds] > 1)).all(1)
        bonds = bonds[~(is_chain_break | is_water_constraint)]
    if has_all_bonds:
        return replace(molecule, bonds=sorted_bonds([*bonds.tolist(), *indirect.tolist()]))
    if set(molecule.names) == {"CA"} and not len(bonds):
        pairs: np.ndarray = np.arange(len(molecule) - 1)[:, None] + [0, 1]
        bonds = pairs[_compute_lengths(positions, cell, pairs) < _MAX_ALPHA_CARBON_DISTANCE]
    else:
        pairs = infer_bonds(numbers, residues, positions, cell)
        lengths = _compute_lengths(positions, cell, pairs)
        _reject_bonds(molecule, pairs, lengths, lengths < _MIN_BOND_LENGTH)
        bonds = np.vstack([bonds, pairs])
    bonds = np.vstack([bonds, indirect])
    for atom in np.setdiff1d(np.flatnonzero(numbers == 1), bonds):
        raise InputError(
            f"hydrogen {atom} ({molecule.format_atom_label(atom)}) is within bonding distance of "
            "no atom; check the units and the box"
        )
    return replace(molecule, bonds=sorted_bonds(bonds.tolist()))


def remove_chain_breaks(
    molecule: Molecule, bonds: np.ndarray, positions: np.ndarray, cell: np.ndarray | None
) -> np.ndarray:
    """Return `bonds` (B, 2) without those that a PDB reader puts across the gaps of a chain."""
    long_bonds = np.flatnonzero(_compute_lengths(positions, cell, bonds) > _MAX_BOND_LENGTH)
    gaps = [
        index
        for index, (i, j) in zip(long_bonds, bonds[long_bonds], strict=True)
        if {molecule.names[i], molecule.names[j]} in _CHAIN_LINKS
        and molecule.residues[i] != molecule.residues[j]
        and molecule.numbers[i]
    ]
    return np.delete(bonds, gaps, axis=0)


def find_undeclared_bonds(molecule: Molecule, positions: np.ndarray) -> np.ndarray:
    """Return the bonds (B, 2) between heavy atoms that `positions` in Å show and `molecule` lacks.

    Both atoms must have a free valence, which excludes most clashes in a badly packed cell.
    """
    numbers, bonds = np.array(molecule.numbers), np.array(molecule.bonds, int).reshape(-1, 2)
    max_degrees = np.array([_MAX_DEGREES.get(number, 0) for number in molecule.numbers])
    atoms = np.flatnonzero(np.bincount(bonds.ravel(), minlength=len(numbers)) < max_degrees)
    if len(atoms) < 2 or has_placeholder_coordinates(positions[atoms]):
        return np.empty((0, 2), int)
    radii = covalent_radii[numbers[atoms]]
    pairs, lengths = find_covalent_pairs(radii, positions[atoms])
    excess, residues = lengths - radii[pairs].sum(0), np.array(molecule.residues)[atoms[pairs]]
    is_bond = (lengths > 1) & ((residues[0] == residues[1]) | (excess < BOND_TOLERANCE / 2))
    missing = set(sorted_bonds(atoms[pairs[:, is_bond]].T.tolist())) - set(molecule.bonds)
    return np.array(sorted(missing), int).reshape(-1, 2)


def infer_constraints(molecule: Molecule, frames: np.ndarray) -> tuple[Bond, ...]:
    """Return the bonds of constant length in `frames` (T, N, 3) of unwrapped molecules.

    In fewer than 10 frames one bond can be constant by chance, so the median over all bonds between
    the same two elements must be constant too. With one frame, bonds to hydrogen are assumed.
    """
    if len(frames) < 2:
        return sorted_bonds(molecule.find_bonds_to_hydrogen())
    bonds = np.array(molecule.bonds, int).reshape(-1, 2)
    deviations = compute_distances(frames[:: 1 + len(frames) // 50], bonds).std(0, ddof=1)
    bond_types = np.sort(np.array(molecule.numbers)[bonds], axis=1) @ [1, 1000]
    is_constrained = deviations < _MAX_CONSTRAINT_DEVIATION
    for bond_type in np.unique(bond_types) if len(frames) < 10 else ():
        median = np.median(deviations[bond_types == bond_type])
        is_constrained[bond_types == bond_type] &= median < _MAX_CONSTRAINT_DEVIATION / 2
    return sorted_bonds(bonds[is_constrained].tolist())


def _compute_lengths(
    positions: np.ndarray, cell: np.ndarray | None, pairs: np.ndarray
) -> np.ndarray:
    vectors = cells.apply_minimum_image(positions[pairs[:, 0]] - positions[pairs[:, 1]], cell)
    return np.linalg.norm(vectors, axis=1)


def _reject_bonds(
    molecule: Molecule, bonds: np.ndarray, lengths: np.ndarray, is_invalid: np.ndarray
) -> None:
    for index in np.flatnonzero(is_invalid):
        first, second = (f"{atom} ({molecule.format_atom_label(atom)})" for atom in bonds[index])
        raise InputError(
            f"atoms {first} and {second} are {lengths[index]:.2f} Å apart, but a bond must be "
            f"{_MIN_BOND_LENGTH} to {_MAX_BOND_LENGTH} Å long; check the units, the box, and that "
            "the topology and the trajectory have the same atom order"
        )
