"""The topology of an all-atom system: elements, names, residues and bonds, without coordinates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from ase.data import atomic_masses
from scipy import sparse

from cgplugin.numerics import cells
from cgplugin.numerics.graphs import (
    Bond,
    build_adjacency_lists,
    compute_bond_distances,
    find_components,
)

# The per-atom fields, and their keys in stored files, which must never change.
_STORED_KEYS = {
    "numbers": "numbers",
    "names": "names",
    "residues": "residues",
    "residue_names": "residue_names",
}
_OPTIONAL_STORED_KEYS = {
    "explicit_masses": "given_masses",
    "chain_ids": "chain_ids",
    "residue_numbers": "residue_numbers",
    "formal_charges": "formal_charges",
}
_PER_ATOM_FIELDS = (*_STORED_KEYS, *_OPTIONAL_STORED_KEYS)
_UNITED_ELEMENTS = (6, 7, 8, 16)  # whose masses may include hydrogens
_MIN_LIQUID_DENSITY = 0.24  # Da/Å³, or 0.4 g/cm³


@dataclass(frozen=True)
class Molecule:
    """The topology of one or more molecules. Every field except `bonds` has one entry per atom.

    A particle of unknown element has the atomic number 0. The fields after `bonds` are empty if the
    source does not specify them. The last three are annotations, which equality ignores.
    """

    numbers: tuple[int, ...]
    names: tuple[str, ...]
    residues: tuple[int, ...]  # zero-based residue indices
    residue_names: tuple[str, ...]
    bonds: tuple[Bond, ...]
    explicit_masses: tuple[float, ...] = ()  # Da, if the elements do not determine them
    chain_ids: tuple[str, ...] = field(default=(), compare=False)
    residue_numbers: tuple[int, ...] = field(default=(), compare=False)  # as in the source file
    formal_charges: tuple[int, ...] = field(default=(), compare=False)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def masses(self) -> np.ndarray:
        """The atomic masses (N,) in Da."""
        return np.array(self.explicit_masses or atomic_masses[list(self.numbers)])

    @cached_property
    def _neighbors(self) -> list[list[int]]:
        return build_adjacency_lists(len(self), self.bonds)

    def list_elements(self, atoms: Iterable[int]) -> list[int]:
        """Return the atomic numbers of `atoms`, with a 1 for each hydrogen of a united atom."""
        numbers = []
        for atom in atoms:
            numbers.append(number := self.numbers[atom])
            if self.explicit_masses and number in _UNITED_ELEMENTS:
                count = (self.explicit_masses[atom] - atomic_masses[number]) / atomic_masses[1]
                numbers += (
                    [1] * round(count) * bool(count < 4.5 and abs(count - round(count)) < 0.1)
                )
        return numbers

    def without_annotations(self) -> Molecule:
        """Return a copy without chain IDs, residue numbers and formal charges.

        Job identities hash this copy, so that they match checkpoints that store no annotations.
        """
        return replace(self, chain_ids=(), residue_numbers=(), formal_charges=())

    def find_pairs_within_bonds(self, max_bond_count: int) -> sparse.csr_array:
        """Return a matrix whose stored entries are the pairs at most `max_bond_count` apart."""
        bonds = np.array(self.bonds, int).reshape(-1, 2).T
        return compute_bond_distances(len(self), bonds, max_bond_count)

    def subset(self, atoms: Sequence[int]) -> Molecule:
        """Return the ascending indices `atoms` as a molecule, with atoms and residues reindexed."""
        columns: dict[str, Any] = {
            name: tuple(values[atom] for atom in atoms) if (values := getattr(self, name)) else ()
            for name in _PER_ATOM_FIELDS
        }
        ranks = {residue: rank for rank, residue in enumerate(dict.fromkeys(columns["residues"]))}
        columns["residues"] = tuple(ranks[residue] for residue in columns["residues"])
        index_map = {atom: index for index, atom in enumerate(atoms)}
        bonds = tuple(
            (index_map[i], index_map[j])
            for i in atoms
            for j in self._neighbors[i]
            if j in index_map and index_map[i] < index_map[j]
        )
        return Molecule(bonds=bonds, **columns)

    @classmethod
    def join(cls, parts: Sequence[Molecule]) -> Molecule:
        """Concatenate `parts`. An optional field is kept if every part has it."""
        residues: list[int] = []
        bonds: list[Bond] = []
        for part in parts:
            atom_offset, residue_offset = len(residues), residues[-1] + 1 if residues else 0
            bonds += [(i + atom_offset, j + atom_offset) for i, j in part.bonds]
            residues += [residue + residue_offset for residue in part.residues]
        columns: dict[str, Any] = {"residues": tuple(residues), "bonds": tuple(bonds)}
        for name in set(_PER_ATOM_FIELDS) - {"residues"}:
            values = [getattr(part, name) for part in parts]
            columns[name] = tuple(chain.from_iterable(values)) if all(values) else ()
        return cls(**columns)

    @cached_property
    def species_atom_indices(self) -> list[np.ndarray]:
        """The atom indices (copies, atoms) of each species, in order of first appearance."""
        species: dict[tuple, list[tuple[int, ...]]] = {}
        names_are_types = 1 not in self.numbers  # particles without hydrogens are beads
        for atoms in find_components(len(self), self.bonds):
            index_map = {atom: index for index, atom in enumerate(atoms)}
            labels = (
                (self.numbers[atom], self.residue_names[atom], names_are_types and self.names[atom])
                for atom in atoms
            )
            adjacency = (tuple(index_map[j] for j in self._neighbors[i]) for i in atoms)
            species.setdefault((*labels, *adjacency), []).append(atoms)
        return [np.array(copies) for copies in species.values()]

    def format_atom_label(self, atom: int) -> str:
        """Return a label such as "ALA2:CA", with the residue's one-based index."""
        return f"{self.residue_names[atom]}{self.residues[atom] + 1}:{self.names[atom]}"

    def find_bonds_to_hydrogen(self) -> list[Bond]:
        """Return each bond to a hydrogen as (hydrogen, bonded atom)."""
        directed_bonds = (pair for bond in self.bonds for pair in (bond, bond[::-1]))
        return [(i, j) for i, j in directed_bonds if self.numbers[i] == 1]

    def is_planar(self, atom: int) -> bool:
        """Return whether `atom` is a carbon or nitrogen with fewer than four bonds."""
        return self.numbers[atom] in (6, 7) and len(self._neighbors[atom]) < 4

    def find_rotatable_torsions(self) -> np.ndarray:
        """Return one heavy-atom torsion per rotatable bond, as atom indices (T, 4).

        Ring bonds and bonds between two planar atoms, such as amide bonds, are not rotatable.
        """
        neighbors, is_planar = self._neighbors, self.is_planar

        def list_heavy_neighbors(atom: int, excluded: int) -> list[int]:
            heavy = [n for n in neighbors[atom] if n != excluded and self.numbers[n] > 1]
            return sorted(heavy, key=lambda n: (not is_planar(n), -len(neighbors[n])))

        torsions = []
        for j, k in self.bonds:
            before, after = list_heavy_neighbors(j, k), list_heavy_neighbors(k, j)
            if not (before and after) or (is_planar(j) and is_planar(k)):
                continue
            components = find_components(len(self), set(self.bonds) - {(j, k)})
            if not any(j in component and k in component for component in components):
                torsions.append((before[0], j, k, after[0]))
        return np.array(torsions, dtype=int).reshape(-1, 4)

    def find_backbone_paths(self) -> list[tuple[int, ...]]:
        """Return the atoms CA, C, N, CA, C, N, CA around each amino acid that has both φ and ψ."""
        end_names = ("CA", "CH3", "C")  # the methyl carbon of a cap stands for CA
        paths: list[tuple[int, ...]] = [
            (atom,) for atom, name in enumerate(self.names) if name in end_names
        ]
        for names in (["C"], ["N"], ["CA"], ["C"], ["N"], end_names):
            paths = [
                (*path, atom)
                for path in paths
                for atom in self._neighbors[path[-1]]
                if self.names[atom] in names and atom not in path
            ]
        return paths

    def to_manifest(self) -> dict[str, Any]:
        """Return the JSON-serializable form. Empty optional fields are omitted."""
        manifest = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        optional = {key: getattr(self, name) for name, key in _OPTIONAL_STORED_KEYS.items()}
        return manifest | {"bonds": self.bonds} | {k: v for k, v in optional.items() if v}

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Molecule:
        """Return the molecule that `to_manifest` stored."""
        columns: dict[str, Any] = {name: tuple(manifest[key]) for name, key in _STORED_KEYS.items()}
        columns |= {name: tuple(manifest.get(k, ())) for name, k in _OPTIONAL_STORED_KEYS.items()}
        return cls(bonds=sorted_bonds(manifest["bonds"]), **columns)


def sorted_bonds(pairs: Iterable[Sequence[int]]) -> tuple[Bond, ...]:
    """Return the distinct pairs of different atoms in ascending order, lower index first."""
    return tuple(sorted({(int(min(i, j)), int(max(i, j))) for i, j in pairs if i != j}))


def is_liquid(masses: np.ndarray, cell: np.ndarray) -> bool:
    """Return whether `masses` (Da) in `cell` (3, 3), in Å, have the density of a liquid."""
    return bool(masses.sum() > _MIN_LIQUID_DENSITY * cells.compute_volume(cell))
