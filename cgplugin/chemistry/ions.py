"""Perception of formal charges for a file that has a bond table, but no or inconsistent charges."""

from dataclasses import replace

import numpy as np
from ase import Atoms

from cgplugin.chemistry import valence
from cgplugin.chemistry.lewis import solve_bond_orders
from cgplugin.chemistry.structure import Structure, touching_pairs

# In `Atoms.info`, the set of sorted index pairs that the file lists as double, triple or aromatic.
MULTIPLE_BONDS_KEY = "multiple_bonds"
# The costs of a π bond that the file lists and of one that it does not. Two formal charges cost 4,
# so one bond with a wrong type does not ionize a molecule.
_LISTED_COST, _UNLISTED_COST = -0.75, 2.0
_MAX_LINEAR_RESULTANT = 0.6  # the length of the sum of two unit vectors at an angle of 145°


def perceive_charges(atoms: Atoms, is_strict: bool = True) -> np.ndarray | None:
    """Return the formal charges (N,) of the Lewis structure that best fits the file's bond table.

    Return None if there is none. If `is_strict`, also return None for an ion that may instead be a
    radical, lack a hydrogen or have the opposite charge.
    """
    numbers, bonds = atoms.numbers, touching_pairs(atoms.numbers, atoms.positions)
    structure = Structure("", numbers, atoms.positions, bonds)
    degrees, listed_pairs = valence.compute_degrees(structure), atoms.info[MULTIPLE_BONDS_KEY]
    pairs = map(tuple, np.sort(bonds, axis=0).T.tolist())
    is_listed = np.array([pair in listed_pairs for pair in pairs], bool)
    costs = np.where(is_listed, _LISTED_COST, _UNLISTED_COST * bool(listed_pairs))
    # Programs type the bonds of carboxylate, nitro, phosphate and sulfonate groups in many ways.
    is_oxo = _find_oxo_atoms(structure)
    is_to_nitrogen = (numbers[bonds] == 7).any(axis=0)
    costs = np.where(is_oxo[bonds].any(axis=0), _LISTED_COST * is_to_nitrogen, costs)
    is_phosphoryl = (numbers == 15) & (degrees == 4)
    max_pi_counts = np.where((numbers == 8) | is_phosphoryl | _find_bent_atoms(structure), 1, 3)
    if (lewis := solve_bond_orders(structure, costs, max_pi_counts)) is None:
        return None
    charges = lewis.formal_charges
    if not is_strict:
        return charges
    is_halide = np.isin(numbers, (9, 17, 35, 53)) & (degrees == 0)
    is_plausible = (charges >= 0) | is_oxo | is_halide | (_count_neighbors(bonds, charges > 0) > 0)
    has_pi_bond = np.isin(np.arange(len(atoms)), bonds[:, lewis.pi_bonds > 0])
    if not atoms.get_initial_charges().any():  # nothing contradicts a conjugated anion
        is_plausible |= _count_neighbors(bonds, has_pi_bond) > 0
    if not is_plausible.all() or charges[numbers == 6].any():
        return None
    # One π bond more or fewer can turn a conjugated anion into a cation with the same bond table.
    is_localized = is_oxo | is_halide | (degrees > 3) | (_count_neighbors(bonds, is_oxo) > 0)
    if delocalized_charge := charges[~is_localized].sum():
        total = np.array([charges.sum() - 2 * np.sign(delocalized_charge)])
        opposite = replace(structure, fragments=np.zeros_like(numbers), fragment_charges=total)
        other = solve_bond_orders(opposite, costs, max_pi_counts)
        if (
            other
            and not other.formal_charges[numbers == 6].any()
            and np.count_nonzero(other.formal_charges) <= np.count_nonzero(charges)
            and other.pi_bonds[costs > 0].sum() <= lewis.pi_bonds[costs > 0].sum()
        ):
            return None
    return charges


def has_anionic_oxygen(atoms: Atoms, structure: Structure) -> bool:
    """Return whether the bond table of `atoms` implies an O⁻ that is not bonded to nitrogen."""
    if (listed_pairs := atoms.info.get(MULTIPLE_BONDS_KEY)) is None:
        return False
    numbers, bonds, degrees = structure.numbers, structure.bonds, valence.compute_degrees(structure)
    is_terminal = (numbers == 8) & (degrees == 1)
    max_double_bonds = np.where((numbers == 7) | ((numbers == 16) & (degrees != 3)), 2, 1)
    if (_count_neighbors(bonds, is_terminal) > max_double_bonds).any():
        return True
    carbon_bonds = bonds[:, is_terminal[bonds].any(axis=0) & (numbers[bonds] == 6).any(axis=0)]
    pairs = map(tuple, np.sort(carbon_bonds, axis=0).T.tolist())
    return bool(listed_pairs) and not listed_pairs.issuperset(pairs)


def _find_oxo_atoms(structure: Structure) -> np.ndarray:
    """Return the mask (N,) of the terminal O and S atoms that share their neighbor with another."""
    is_terminal = np.isin(structure.numbers, (8, 16)) & (valence.compute_degrees(structure) == 1)
    is_center = _count_neighbors(structure.bonds, is_terminal) > 1
    return is_terminal & (_count_neighbors(structure.bonds, is_center) > 0)


def _find_bent_atoms(structure: Structure) -> np.ndarray:
    """Return the mask (N,) of the C, N and O atoms whose two bonds are not collinear."""
    first, second = structure.bonds
    vectors = structure.positions[second] - structure.positions[first]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    resultants = np.zeros((len(structure), 3))
    np.add.at(resultants, structure.bonds.ravel(), np.vstack([vectors, -vectors]))
    is_bent = np.linalg.norm(resultants, axis=1) > _MAX_LINEAR_RESULTANT
    return is_bent & (valence.compute_degrees(structure) == 2) & (structure.numbers < 10)


def _count_neighbors(bonds: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.bincount(bonds.ravel(), mask[bonds[::-1]].ravel(), len(mask))
