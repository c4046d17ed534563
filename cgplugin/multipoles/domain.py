"""The valence states that a model was trained on, and the check of a structure against them.

The network reads no bond orders, so a fragment is in the domain if either the input's Lewis
structure or the lowest-cost one has only trained states. `NC(N)=[NH2+]` and `N[C+](N)N` both pass.
"""

import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from ase.data import chemical_symbols
from rdkit import Chem

from cgplugin.chemistry.lewis import (
    SUPPORTED_ELEMENTS,
    BondOrders,
    find_bond_orders,
    split_fragments,
)
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError

# The states of the bundled model's training labels. They apply to a model file that lists none.
BUNDLED_VALENCE_STATES = frozenset(
    re.findall(
        r"\S+",
        """
        HX1v1 FX1v1 F-X0v0 ClX1v1 ClX4v7 Cl-X0v0
        CX2v4 CX3v4 CX4v4 C-X1v3/N C-X1v3/dipolar
        NX1v3 NX2v3 NX3v3 N-X1v2/dipolar N-X2v2 N-X2v2/dipolar
        N+X2v4 N+X2v4/dipolar N+X3v4 N+X3v4/dipolar N+X4v4 N+X4v4/dipolar
        OX1v2 OX2v2 O-X1v1 O-X1v1/dipolar O+X1v3/dipolar O+X2v3/dipolar O+X3v3
        SX1v2 SX2v2 SX2v4 SX3v4 SX3v6 SX4v6 SX6v6 S-X1v1 S+X3v3
        """,
    )
)
# Where nothing matches this, every state is among those above, and no perception is needed.
_UNCOMMON_ATOM = Chem.MolFromSmarts(
    "[!$([#1,F,Cl;+0;v1]);!$([#6+0v4]);!$([#7+0v3]);!$([#8,#16;+0;v2]);!$([#7+v4]);!$([O-v1])"
    ";!$([S+0X4v6])]"
)
_ION_NAMES = {"C+": "a carbocation", "C-": "a carbanion", "O+": "an oxonium ion"}


def format_valence_states(structure: Structure, lewis: BondOrders) -> list[str]:
    """Return each atom's state: element, formal charge, neighbor count (X) and valence (v).

    `N+X3v4` is an iminium nitrogen. The suffix `/dipolar` marks a charge beside an opposite one,
    as in a nitro group. A charged terminal carbon also names its neighbor, which distinguishes
    cyanide from an acetylide.
    """
    numbers, bonds, charges = structure.numbers, structure.bonds, lewis.formal_charges
    degrees = np.bincount(bonds.ravel(), minlength=len(structure))
    valences = degrees + np.bincount(bonds.ravel(), np.tile(lewis.pi_bonds, 2), len(structure))
    columns = numbers.tolist(), charges.tolist(), degrees.tolist(), valences.astype(int).tolist()
    states = [
        f"{chemical_symbols[number]}{'+' * charge}{'-' * -charge}X{degree}v{valence}"
        for number, charge, degree, valence in zip(*columns, strict=True)
    ]
    for atom in np.flatnonzero(charges):
        neighbors = bonds[::-1][bonds == atom]
        if (charges[neighbors] * charges[atom] < 0).any():
            states[atom] += "/dipolar"
        elif numbers[atom] == 6 and len(neighbors) == 1:
            states[atom] += f"/{chemical_symbols[numbers[neighbors[0]]]}"
    return states


def collect_valence_states(structures: Iterable[Structure]) -> set[str]:
    """Return the states of the lowest-cost Lewis structures of all fragments that have one."""
    states: set[str] = set()
    for _, fragment in _iterate_distinct_fragments(structures):
        if lewis := find_bond_orders(fragment):
            states.update(format_valence_states(fragment, lewis))
    return states


def check_valence_states(structure: Structure, trained_states: Collection[str]) -> None:
    """Raise `InputError` if every Lewis structure tried has a state outside `trained_states`.

    Fragments with an element outside `lewis.SUPPORTED_ELEMENTS` are not checked, nor are atoms
    of an element that `trained_states` does not mention.
    """
    if (
        structure.lewis
        and BUNDLED_VALENCE_STATES.issubset(trained_states)
        and not structure.lewis.HasSubstructMatch(_UNCOMMON_ATOM)
    ):
        return
    for atoms, fragment in _iterate_distinct_fragments([structure]):
        lewis = find_bond_orders(fragment)
        states = format_valence_states(fragment, lewis) if lewis else []
        if lewis and all(_is_trained(state, trained_states) for state in states):
            continue
        if structure.lewis:
            input_states = format_valence_states(structure, _read_bond_orders(structure))
            states = [input_states[atom] for atom in atoms]
        if not states:
            raise InputError(
                f"{fragment.format_fragment_formula(0)} with charge {fragment.charge} has no Lewis "
                "structure with supported valences; carbenes, nitrenes, nitrenium and oxenium "
                "ions, and bridging hydrogens are outside the model's domain"
            )
        for atom, state in zip(atoms, states, strict=True):
            if not _is_trained(state, trained_states):
                raise InputError(
                    f"{structure.format_atom_label(atom)} is {_ION_NAMES.get(state[:2], 'an atom')}"
                    f" in the valence state {state} (X neighbors, valence v), which the model's "
                    "training labels do not contain; label such molecules with `cgplugin label`, "
                    "and fine-tune on them with the option `from` of `cgplugin train-multipoles`"
                )


def _is_trained(state: str, trained_states: Collection[str]) -> bool:
    return state in trained_states or _get_element(state) not in map(_get_element, trained_states)


def _get_element(state: str) -> str:
    return re.split("[-+X]", state)[0]


def _iterate_distinct_fragments(
    structures: Iterable[Structure],
) -> Iterator[tuple[np.ndarray, Structure]]:
    """Yield the atom indices and the structure of each distinct fragment of supported elements."""
    topologies = set()
    for structure in structures:
        for atoms, fragment in split_fragments(structure):
            topology = fragment.numbers.tobytes(), fragment.bonds.tobytes(), fragment.charge
            if topology not in topologies and SUPPORTED_ELEMENTS.issuperset(fragment.numbers):
                topologies.add(topology)
                yield atoms, fragment


def _read_bond_orders(structure: Structure) -> BondOrders:
    molecule = Chem.Mol(structure.lewis)
    Chem.Kekulize(molecule, clearAromaticFlags=True)
    bonds = (molecule.GetBondBetweenAtoms(*pair) for pair in structure.bonds.T.tolist())
    return BondOrders(
        np.array([bond.GetBondTypeAsDouble() - 1 for bond in bonds], dtype=int),
        np.array([atom.GetFormalCharge() for atom in molecule.GetAtoms()]),
    )
