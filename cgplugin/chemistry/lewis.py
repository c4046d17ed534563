"""Perception of bond orders and formal charges from connectivity and geometry."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from rdkit import Chem, rdBase
from scipy import sparse

from cgplugin.chemistry import stereo, valence
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError

# Per element, its valence states: the sum of bond orders, the formal charge, and the cost.
_HALOGEN_STATES: list[tuple[int, int, float]] = [
    (1, 0, 0),
    (0, -1, 0),
    (2, 1, 8),
    (3, 0, 2),
    (5, 0, 2),
    (7, 0, 2),
]
_VALENCE_STATES: dict[int, list[tuple[int, int, float]]] = {
    1: [(1, 0, 0)],
    6: [(4, 0, 0), (3, -1, 6), (3, 1, 6)],
    7: [(3, 0, 0), (4, 1, 2), (2, -1, 2.2)],
    8: [(2, 0, 0), (1, -1, 2), (3, 1, 4)],
    9: _HALOGEN_STATES[:2],
    15: [(3, 0, 0), (5, 0, 1), (4, 1, 3), (6, -1, 3)],
    16: [(2, 0, 0), (4, 0, 1), (6, 0, 2), (1, -1, 2.1), (3, 1, 3)],
    **dict.fromkeys((17, 35, 53), _HALOGEN_STATES),
}
SUPPORTED_ELEMENTS = frozenset(_VALENCE_STATES)
_MAX_DEGREES = np.full(119, 12)
_MAX_DEGREES[[1, 6, 7]] = [1, 4, 4]
# Relative to the sum of covalent radii. The bridgeheads of bicyclo[1.1.1]pentane have 1.22.
_MIN_CONTACT_LENGTH = 1.1
_LENGTH_COST = 4.0  # of a π bond, per unit of relative length; it only breaks ties
_BOND_TYPES = (Chem.BondType.SINGLE, Chem.BondType.DOUBLE, Chem.BondType.TRIPLE)
_NO_SOLUTION_MESSAGE = "no bond orders fit the bonds and the charge; provide an SDF or a SMILES"


class BondOrders(NamedTuple):
    """A Lewis structure, in the bond and atom order of a `Structure`."""

    pi_bonds: np.ndarray  # (B,), each bond's order minus one
    formal_charges: np.ndarray  # (N,)


def build_skeleton(numbers: np.ndarray, bonds: np.ndarray) -> Chem.RWMol:
    """Return an unsanitized RDKit molecule whose `bonds` (2, B) are all single."""
    molecule = Chem.RWMol()
    for number in numbers.tolist():
        atom = Chem.Atom(number)
        atom.SetNoImplicit(True)
        molecule.AddAtom(atom)
    for pair in bonds.T.tolist():
        molecule.AddBond(*pair, Chem.BondType.SINGLE)
    return molecule


def build_lewis_structure(structure: Structure) -> Chem.Mol:
    """Return an RDKit molecule with the structure's conformer and that conformer's stereochemistry.

    Missing bond orders come from `solve_bond_orders`, because RDKit's search can silently drop a
    charge, and takes exponential time.
    """
    if not (molecule := structure.lewis):
        if (bond_orders := solve_bond_orders(structure)) is None:
            raise InputError(_NO_SOLUTION_MESSAGE)
        molecule = build_molecule(structure, bond_orders)
    return stereo.assign_stereo(molecule, structure.positions)


def build_molecule(structure: Structure, lewis: BondOrders) -> Chem.Mol:
    """Return a sanitized RDKit molecule, without a conformer, in the same atom and bond order."""
    molecule = build_skeleton(structure.numbers, structure.bonds)
    for index in np.flatnonzero(lewis.pi_bonds).tolist():
        molecule.GetBondWithIdx(index).SetBondType(_BOND_TYPES[lewis.pi_bonds[index]])
    for index in np.flatnonzero(lewis.formal_charges).tolist():
        molecule.GetAtomWithIdx(index).SetFormalCharge(int(lewis.formal_charges[index]))
    with rdBase.BlockLogs():
        if Chem.SanitizeMol(molecule, catchErrors=True):
            raise InputError(_NO_SOLUTION_MESSAGE)
    return molecule.GetMol()


def split_fragments(structure: Structure) -> Iterator[tuple[np.ndarray, Structure]]:
    """Yield each fragment's atom indices and its structure, for bond-order perception.

    A long bond to an atom with too many neighbors is a non-bonded contact, and is omitted.
    """
    bonds = structure.bonds
    degrees = valence.compute_degrees(structure)
    if (is_overcoordinated := degrees > _MAX_DEGREES[structure.numbers]).any():
        is_long = valence.compute_relative_bond_lengths(structure) > _MIN_CONTACT_LENGTH
        bonds = bonds[:, ~(is_long & is_overcoordinated[bonds].any(axis=0))]
    bonds = bonds[:, np.argsort(structure.fragments[bonds[0]], kind="stable")]
    fragment_atoms = structure.list_fragment_atoms()
    offsets = np.searchsorted(structure.fragments[bonds[0]], np.arange(len(fragment_atoms) + 1))
    local_indices = np.empty(len(structure), dtype=int)
    for index, atoms in enumerate(fragment_atoms):
        local_indices[atoms] = np.arange(len(atoms))
        fragment = Structure(
            structure.name,
            structure.numbers[atoms],
            structure.positions[atoms],
            local_indices[bonds[:, offsets[index] : offsets[index + 1]]],
            np.zeros(len(atoms), dtype=int),
            structure.fragment_charges[index : index + 1],
        )
        yield atoms, fragment


def find_bond_orders(fragment: Structure) -> BondOrders | None:
    """Return a Lewis structure of one fragment, or None if it has none.

    A greedy matching solves most molecules far faster than `solve_bond_orders`, the fallback.
    """
    return _match_greedily(fragment) or solve_bond_orders(fragment)


def _match_greedily(fragment: Structure) -> BondOrders | None:
    """Assign π bonds, forced ones first, then the shortest. Only N+ (X4), O- and S- are charged."""
    numbers, bonds = fragment.numbers, fragment.bonds
    degrees = valence.compute_degrees(fragment)
    charges = ((numbers == 7) & (degrees == 4)).astype(int)
    missing = valence.NEUTRAL_VALENCES[numbers] + charges - degrees
    missing = np.where((numbers == 16) & (degrees > 2) & (degrees < 5), degrees - 2, missing)
    candidates = np.flatnonzero((missing[bonds] > 0).all(axis=0))
    candidates = candidates[
        np.argsort(valence.compute_relative_bond_lengths(fragment)[candidates], kind="stable")
    ]
    pairs, remaining = bonds.T.tolist(), missing.tolist()
    open_bonds: dict[int, set[int]] = {atom: set() for atom in np.flatnonzero(missing > 0).tolist()}
    for bond in candidates.tolist():
        for atom in pairs[bond]:
            open_bonds[atom].add(bond)
    pi_bonds = np.zeros(len(pairs), dtype=int)
    stack = candidates[::-1].tolist()
    stack += [bond for bond in stack if any(len(open_bonds[atom]) == 1 for atom in pairs[bond])]
    while stack:
        first, second = pairs[bond := stack.pop()]
        if not (count := min(remaining[first], remaining[second])):
            continue
        pi_bonds[bond] += count
        for atom in (first, second):
            remaining[atom] -= count
            for closed in () if remaining[atom] else tuple(open_bonds[atom]):
                for end in pairs[closed]:
                    open_bonds[end].discard(closed)
                    if len(open_bonds[end]) == 1:
                        stack.extend(open_bonds[end])
    missing = np.array(remaining)
    is_anion = (missing == 1) & (degrees == 1) & ((numbers == 8) | (numbers == 16))
    charges -= is_anion
    if missing[~is_anion].any() or charges.sum() != fragment.charge or (pi_bonds > 2).any():
        return None
    return BondOrders(pi_bonds, charges)


def solve_bond_orders(
    structure: Structure,
    pi_costs: np.ndarray | float = 0.0,
    max_pi_counts: np.ndarray | None = None,
) -> BondOrders | None:
    """Return the lowest-cost Lewis structure from an integer program, or None if none exists.

    `pi_costs` (B,) are added to the cost of each π bond, and `max_pi_counts` (N,) limit the π bonds
    per atom. If `structure` has no fragment charges, they are unconstrained.
    """
    from scipy import optimize  # slow to load, and most input has bond orders

    count, bonds = len(structure), structure.bonds
    degrees = valence.compute_degrees(structure)
    states = [
        (atom, total_order - degrees[atom], charge, cost)
        for atom, number in enumerate(structure.numbers.tolist())
        for total_order, charge, cost in _VALENCE_STATES.get(number, ())
        if total_order >= degrees[atom] and (total_order < 4 or number < 10 or degrees[atom] > 1)
    ]
    if max_pi_counts is not None:
        states = [state for state in states if state[1] <= max_pi_counts[state[0]]]
    if not states:
        return None
    atoms, pi_counts, charges, costs = np.reshape(states, (-1, 4)).T
    atoms, identity = atoms.astype(int), sparse.eye_array(count, format="csc")
    blocks = [
        [None, identity[:, atoms]],
        [identity[:, bonds[0]] + identity[:, bonds[1]], identity[:, atoms] * -pi_counts],
    ]
    if fragment_count := len(structure.fragment_charges):
        fragment_identity = sparse.eye_array(fragment_count, format="csc")
        blocks.append([None, fragment_identity[:, structure.fragments[atoms]] * charges])
    equations = sparse.block_array(blocks)
    length_costs = _LENGTH_COST * (valence.compute_relative_bond_lengths(structure) - 0.9)
    right_hand_side = np.concatenate([np.ones(count), np.zeros(count), structure.fragment_charges])
    result = optimize.milp(
        np.concatenate([length_costs + pi_costs, costs]),
        integrality=1,
        bounds=(0, 2),
        constraints=(equations, right_hand_side, right_hand_side),
    )
    if not result.success:
        return None
    pi_bonds, state_weights = np.split(result.x.round().astype(int), [bonds.shape[1]])
    return BondOrders(pi_bonds, charges[state_weights > 0].astype(int))
