"""Checks, without bond orders, that a geometry can be a complete closed-shell molecule."""

from functools import lru_cache

import numpy as np
from ase.data import covalent_radii
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from cgplugin.chemistry.structure import CHARGE_HINT, Structure
from cgplugin.errors import InputError

NEUTRAL_VALENCES = np.zeros(119, dtype=int)  # 0 for an element that is not checked
NEUTRAL_VALENCES[[1, 6, 7, 8, 9, 15, 16, 17, 35, 53]] = [1, 4, 3, 2, 1, 3, 2, 1, 1, 1]
_MAX_TRIPLE_BOND_LENGTH = 0.89  # relative to the sum of covalent radii
# The minimum sum of the angles at a linear and a planar carbon. Two bonds count their angle twice.
_MIN_ANGLE_SUMS = {2: 2 * np.radians(135), 3: np.radians(335)}


def compute_relative_bond_lengths(structure: Structure) -> np.ndarray:
    """Return each bond's length divided by the sum of its atoms' covalent radii, shape (B,)."""
    first, second = structure.positions[structure.bonds]
    radii = covalent_radii[structure.numbers[structure.bonds]]
    return np.linalg.norm(first - second, axis=1) / radii.sum(axis=0)


def compute_degrees(structure: Structure) -> np.ndarray:
    """Return each atom's number of bonds, shape (N,)."""
    return np.bincount(structure.bonds.ravel(), minlength=len(structure))


def has_shared_hydrogen(structure: Structure) -> bool:
    """Return whether a hydrogen has more than one bond, as when two molecules clash."""
    return bool((compute_degrees(structure)[structure.numbers == 1] > 1).any())


def is_flat(positions: np.ndarray) -> bool:
    """Return whether there are at least four finite `positions` (N, 3), in one plane."""
    if len(positions) < 4 or not np.isfinite(positions).all():
        return False
    return bool(np.linalg.svd(positions - positions.mean(axis=0), compute_uv=False)[2] < 0.01)


def reject_2d_coordinates(structure: Structure) -> None:
    """Raise if planar coordinates have a four-coordinate atom or too long a bond to hydrogen."""
    if is_flat(structure.positions):
        is_to_hydrogen = (structure.numbers[structure.bonds] == 1).sum(axis=0) == 1
        lengths = compute_relative_bond_lengths(structure)[is_to_hydrogen]
        if compute_degrees(structure).max() > 3 or (lengths > 1.2).any():
            raise InputError("the coordinates are planar, but the bonds fit no planar molecule")


def check_closed_shell(structure: Structure) -> None:
    """Raise `InputError` if the geometry lacks hydrogens, or its bonds contradict its charges."""
    for atom in _find_undercoordinated_atoms(structure):
        raise InputError(
            f"the geometry shows that hydrogens are missing at {structure.format_atom_label(atom)}"
            ", or that it is a radical or a carbanion; add them, or provide an SDF or a SMILES"
        )
    arrays = (structure.numbers, structure.bonds, structure.fragments)
    minimum, maximum = _compute_charge_range(*(array.astype(int).tobytes() for array in arrays))
    charges = structure.fragment_charges
    for fragment in np.flatnonzero((charges < minimum) | (charges > maximum)).tolist():
        raise InputError(
            f"{structure.format_fragment_formula(fragment)} has no closed shell with charge "
            f"{charges[fragment]}: hydrogens are missing, or it has another charge; {CHARGE_HINT}"
        )


def _find_undercoordinated_atoms(structure: Structure) -> np.ndarray:
    """Return the C and N atoms with too few neighbors for the lengths and angles of their bonds."""
    bonds, degrees, is_carbon = structure.bonds, compute_degrees(structure), structure.numbers == 6
    lacks_bonds = is_carbon & (degrees == 0)
    ends = bonds[:, compute_relative_bond_lengths(structure) > _MAX_TRIPLE_BOND_LENGTH].ravel()
    lacks_bonds[ends] |= ((degrees == 1) & (is_carbon | (structure.numbers == 7)))[ends]
    neighbors, offsets = bonds[::-1].ravel()[np.argsort(bonds.ravel())], degrees.cumsum() - degrees
    for degree, min_angle_sum in _MIN_ANGLE_SUMS.items():
        atoms = np.flatnonzero(is_carbon & (degrees == degree))
        vectors = structure.positions[neighbors[offsets[atoms, None] + np.arange(degree)]]
        vectors = vectors - structure.positions[atoms, None]
        vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
        cosines = (vectors * vectors[:, np.arange(degree) - 1]).sum(axis=2)
        lacks_bonds[atoms] = np.arccos(cosines.clip(-1, 1)).sum(axis=1) < min_angle_sum
    return np.flatnonzero(lacks_bonds)


@lru_cache(maxsize=8)
def _compute_charge_range(*topology: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return bounds on each fragment's charge over all Lewis structures with these σ bonds.

    An atom's charge is its number of π bonds minus the number that makes it neutral. That number is
    required of carbons and optional for other atoms, so the bounds follow from maximum matchings.
    """
    numbers, flat_bonds, fragments = (np.frombuffer(array, dtype=int) for array in topology)
    degrees = np.bincount(flat_bonds, minlength=len(numbers))
    valences, is_carbon = NEUTRAL_VALENCES[numbers], numbers == 6
    neutral = np.where(is_carbon, np.maximum(4 - degrees, 0), valences - degrees)
    is_hypervalent = (numbers > 10) & (degrees > 2)  # as in SO3 and SF6
    required = np.where(is_carbon, np.minimum(neutral, 2), 0)
    optional = np.clip(neutral + 1 + is_hypervalent, 0, 2) * (valences > 1)
    allowed = np.where(is_carbon, required, optional)

    among_carbons, satisfied, max_pi_bonds = _match_pi_bonds(
        flat_bonds.reshape(2, -1), [required, required, allowed], [required, allowed, allowed]
    )
    unsatisfied = np.bincount(fragments, required - satisfied)
    minimum = np.bincount(
        fragments, 2 * required - among_carbons - neutral - 2 * is_hypervalent * (degrees - 2)
    )
    maximum = np.bincount(fragments, max_pi_bonds - neutral)
    # The margin admits one carbocation or carbanion. `assemble_structure` checks the parity.
    margin = np.where(unsatisfied > 1, -np.inf, 1 + unsatisfied)
    margin[np.bincount(fragments, valences == 0) > 0] = np.inf
    return minimum - margin, maximum + margin


def _match_pi_bonds(bonds: np.ndarray, left_capacities: list, right_capacities: list) -> np.ndarray:
    """Return the π bonds per atom in a maximum bipartite matching, for each pair of capacities.

    A capacity is 0 to 2 per atom. Each bond is an edge in both directions, which lets an odd ring
    have half-integer bond orders.
    """
    left, right = (
        np.array(c)[..., None] > np.arange(2) for c in (left_capacities, right_capacities)
    )
    nodes = np.arange(left.size, dtype=np.int32).reshape(left.shape)
    first, second = np.hstack([bonds, bonds[::-1]])
    case, bond, i, j = np.nonzero(left[:, first, :, None] & right[:, second, None, :])
    edges = nodes[case, first[bond], i], nodes[case, second[bond], j]
    graph = csr_array((np.ones(len(case)), edges), shape=(left.size,) * 2)
    return (maximum_bipartite_matching(graph, "column") >= 0).reshape(left.shape).sum(axis=2)
