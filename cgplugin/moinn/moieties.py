"""Convert soft type assignments to types, moieties and beads."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cgplugin.errors import InputError
from cgplugin.moinn.merging import GroupMerger, Groups
from cgplugin.moinn.molecules import Molecules
from cgplugin.molecule import Molecule
from cgplugin.numerics.graphs import Bond, compute_symmetry_classes, find_components

if TYPE_CHECKING:
    from cgplugin.moinn.model import MoINN

# In heavy atoms. A CH2 chain is one moiety, and as one bead it would have no torsions.
_MAX_BEAD_SIZE = 6


def atom_types(model: "MoINN", molecule: Molecule, frames: np.ndarray) -> np.ndarray:
    """Return each atom's type (N,), from assignments averaged over `frames` (T, N, 3) in Å."""
    numbers, bonds = np.array(molecule.numbers), np.array(molecule.bonds, int).reshape(-1, 2).T
    copies = Molecules([numbers] * len(frames), list(frames), [bonds] * len(frames))
    return hard_types(np.sum(list(model.assign_each(copies)), axis=0), molecule)


def hard_types(assignments: np.ndarray, molecule: Molecule) -> np.ndarray:
    """Return each atom's most probable type (N,), given `assignments` (N, K).

    The assignments of atoms that are equivalent in the bond graph are summed first.
    """
    classes = compute_symmetry_classes(molecule.numbers, molecule.bonds)
    class_sums = np.zeros_like(assignments)
    np.add.at(class_sums, classes, assignments)
    return class_sums.argmax(1)[classes]


def group_moieties(types: np.ndarray, bonds: Iterable[Bond]) -> Groups:
    """Return the atom indices of each moiety: a connected set of bonded atoms of one type."""
    labels = types.tolist()
    return find_components(len(labels), [(i, j) for i, j in bonds if labels[i] == labels[j]])


def check_bead_size(size: int | None) -> None:
    """Raise `InputError` unless `size` is None or a positive number of heavy atoms."""
    if size is not None and size < 1:
        raise InputError(f"the bead size must be 1 or more heavy atoms, got {size}")


def beads(
    types: np.ndarray, molecule: Molecule, size: int | None = None
) -> tuple[Groups, list[Hashable]]:
    """Return the atom indices of each bead, and its type or tuple of types.

    A bead is a moiety in which each hydrogen has the type of its heavy atom. Moieties of more than
    6 heavy atoms are split. With `size`, they are split and merged up to that many heavy atoms,
    and a linear polymer is cut by its repeat units. The beads have the molecule's symmetry, except
    that a ring of equivalent atoms is split into equal parts.
    """
    check_bead_size(size)
    types, bonds_to_hydrogen = types.copy(), molecule.find_bonds_to_hydrogen()
    for hydrogen, heavy_atom in bonds_to_hydrogen:
        types[hydrogen] = types[heavy_atom]
    groups, max_size = group_moieties(types, molecule.bonds), size or _MAX_BEAD_SIZE
    if size or max(sum(molecule.numbers[atom] > 1 for atom in g) for g in groups) > max_size:
        united_atoms = find_components(len(molecule), bonds_to_hydrogen)
        merger = GroupMerger(molecule, united_atoms, max_size)
        for bonds in _split_connected(len(molecule), molecule.bonds):
            moiety_bonds = [(i, j) for i, j in bonds if types[i] == types[j]]
            if size and merger.merge_polymer(bonds, moiety_bonds):
                continue
            for connected in _split_connected(len(molecule), moiety_bonds):
                if not merger.merge_polymer(connected):
                    merger.merge_greedily(connected)
            if size:
                merger.merge_greedily(bonds)
        groups = merger.list_groups()
    labels = (tuple(sorted({int(types[atom]) for atom in group})) for group in groups)
    return groups, [label if len(label) > 1 else label[0] for label in labels]


def _split_connected(atom_count: int, bonds: Sequence[Bond]) -> list[list[Bond]]:
    """Return the bonds of each connected component that has any."""
    components = find_components(atom_count, bonds)
    component_of = {atom: index for index, atoms in enumerate(components) for atom in atoms}
    component_bonds: list[list[Bond]] = [[] for _ in components]
    for bond in bonds:
        component_bonds[component_of[bond[0]]].append(bond)
    return [connected for connected in component_bonds if connected]
