"""The assignment of atoms to beads, and the bead topology that follows from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from scipy import sparse

from cgplugin.errors import InputError
from cgplugin.molecule import Molecule, is_liquid, sorted_bonds
from cgplugin.numerics.graphs import Bond, build_adjacency_lists, compute_bond_distances

MAX_BEADS = 1_000_000


@dataclass(frozen=True, eq=False)
class Species:
    """The copies of one molecule in a system, all with the same beads."""

    mapping: Mapping  # of one copy
    beads: np.ndarray  # (copies, beads), indices in the system

    def extract_frames(self, positions: np.ndarray) -> np.ndarray:
        """Return each copy in each frame of the system, shape (frames × copies, beads, 3)."""
        return positions[:, self.beads].reshape(-1, len(self.mapping), 3)


@dataclass(frozen=True)
class Mapping:
    """Center-of-mass beads, ordered by their lowest atom index."""

    molecule: Molecule
    groups: tuple[tuple[int, ...], ...]  # per bead, its atom indices
    types: tuple[str, ...]  # per bead
    mapping_scheme: str = field(default="", compare=False)  # such as "ca"; "" for a mapping file
    # A force field's types in its order, if they differ from those in `types`; see `type_names`.
    bead_type_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 1 <= len(self) <= MAX_BEADS:
            raise InputError(
                f"the mapping has {len(self):,} beads; choose one with 2 to {MAX_BEADS:,}"
            )
        for atom, use_count in Counter(atom for group in self.groups for atom in group).items():
            if use_count > 1:
                raise InputError(
                    f"the mapping uses atom {atom} ({self.molecule.format_atom_label(atom)}) more "
                    "than once; assign it to one bead"
                )

    @classmethod
    def from_groups(
        cls, molecule: Molecule, groups: Iterable[Iterable[int]], types: Iterable[str]
    ) -> Mapping:
        """Return the mapping with a bead for each group of atom indices, given in any order."""
        beads = sorted(zip((tuple(sorted(map(int, g))) for g in groups), types, strict=True))
        return cls(molecule, tuple(bead[0] for bead in beads), tuple(bead[1] for bead in beads))

    @classmethod
    def from_composition(
        cls, molecule: Molecule, groups: Sequence[Sequence[int]], labels: Sequence[Hashable]
    ) -> Mapping:
        """Return a mapping whose beads share a type if their formulas and `labels` are equal.

        A type is named by its formula, with the suffixes "_2", "_3", ... for further labels.
        """
        variants_by_formula: dict[str, dict[Hashable, int]] = {}
        types = []
        for group, label in zip(groups, labels, strict=True):
            formula = format_bead_formula(molecule.list_elements(group))
            variants = variants_by_formula.setdefault(formula, {})
            variant = variants.setdefault(label, len(variants) + 1)
            types.append(f"{formula}_{variant}" if variant > 1 else formula)
        return cls.from_groups(molecule, groups, types)

    @classmethod
    def concatenate(cls, mappings: Sequence[Mapping]) -> Mapping:
        """Return the system of `mappings` in sequence, with the scheme and types of the first."""
        groups: list[tuple[int, ...]] = []
        atom_offset = 0
        for mapping in mappings:
            groups += [tuple(atom + atom_offset for atom in group) for group in mapping.groups]
            atom_offset += len(mapping.molecule)
        molecule = Molecule.join([mapping.molecule for mapping in mappings])
        types = tuple(name for mapping in mappings for name in mapping.types)
        return replace(mappings[0], molecule=molecule, groups=tuple(groups), types=types)

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def type_names(self) -> tuple[str, ...]:
        """The distinct bead types: `bead_type_names`, or else `types` in order of appearance."""
        return self.bead_type_names or tuple(dict.fromkeys(self.types))

    @property
    def type_indices(self) -> np.ndarray:
        """The index of each bead's type in `type_names`, shape (beads,)."""
        index_by_name = {name: index for index, name in enumerate(self.type_names)}
        return np.array([index_by_name[name] for name in self.types])

    @property
    def masses(self) -> np.ndarray:
        """The mass of each bead in dalton, shape (beads,)."""
        return self._masses.copy()

    @cached_property
    def _masses(self) -> np.ndarray:
        atom_masses = self.molecule.masses
        return np.array([atom_masses[list(group)].sum() for group in self.groups])

    @cached_property
    def atom_to_bead(self) -> dict[int, int]:
        """The bead index of each mapped atom."""
        return {atom: bead for bead, group in enumerate(self.groups) for atom in group}

    @cached_property
    def atom_to_nearest_bead(self) -> dict[int, int]:
        """The bead that is the fewest bonds away, for each atom that is connected to a bead."""
        neighbors = build_adjacency_lists(len(self.molecule), self.molecule.bonds)
        nearest, queue = dict(self.atom_to_bead), list(self.atom_to_bead)
        for atom in queue:
            for neighbor in neighbors[atom]:
                if neighbor not in nearest:
                    nearest[neighbor] = nearest[atom]
                    queue.append(neighbor)
        return nearest

    @cached_property
    def bonds(self) -> tuple[Bond, ...]:
        """The pairs of beads whose atoms are bonded, directly or through unmapped atoms."""
        nearest = self.atom_to_nearest_bead
        atom_bonds = self.molecule.bonds
        return sorted_bonds((nearest[i], nearest[j]) for i, j in atom_bonds if i in nearest)

    @cached_property
    def exclusion_matrix(self) -> sparse.csr_array:
        """A matrix with an entry for each pair within two bonds, which non-bonded terms exclude."""
        return compute_bond_distances(len(self), np.array(self.bonds, int).reshape(-1, 2).T, 2)

    @cached_property
    def species(self) -> list[Species]:
        """The molecules that have beads, grouped by their atoms, beads and bead types."""
        copies_by_key: dict[tuple, tuple[list[int], list[list[int]]]] = {}
        for species_index, copies in enumerate(self.molecule.species_atom_indices):
            for atoms in copies.tolist():
                atom_beads = [self.atom_to_bead.get(atom, -1) for atom in atoms]
                if beads := sorted(set(atom_beads) - {-1}):
                    local_indices = {bead: index for index, bead in enumerate(beads)}
                    types = (self.types[bead] for bead in beads)
                    key = species_index, *map(local_indices.get, atom_beads), *types
                    copies_by_key.setdefault(key, (atoms, []))[1].append(beads)
        return [
            Species(self._extract_molecule(atoms, beads[0]), np.array(beads))
            for atoms, beads in copies_by_key.values()
        ]

    def _extract_molecule(self, atoms: list[int], beads: list[int]) -> Mapping:
        local_indices = {atom: index for index, atom in enumerate(atoms)}
        for atom in (a for bead in beads for a in self.groups[bead] if a not in local_indices):
            raise InputError(
                f"atom {atom} ({self.molecule.format_atom_label(atom)}) shares a bead with atoms "
                "of another molecule; keep each bead within one molecule"
            )
        groups = tuple(tuple(local_indices[atom] for atom in self.groups[bead]) for bead in beads)
        types = tuple(self.types[bead] for bead in beads)
        molecule = self.molecule.subset(atoms)
        return Mapping(molecule, groups, types, self.mapping_scheme, self.type_names)

    @property
    def molecule_count(self) -> int:
        """The number of molecules that have beads."""
        return sum(len(species.beads) for species in self.species)

    @cached_property
    def molecule_indices(self) -> np.ndarray:
        """The index of each bead's molecule, counted species by species; shape (beads,)."""
        indices, offset = np.empty(len(self), int), 0
        for species in self.species:
            indices[species.beads] = offset + np.arange(len(species.beads))[:, None]
            offset += len(species.beads)
        return indices

    def is_liquid(self, cell: np.ndarray) -> bool:
        """Return whether the molecules that have beads fill `cell` (3, 3), in Å, as a liquid."""
        return is_liquid(self.molecule.masses[list(self.atom_to_nearest_bead)], cell)

    def compute_molecule_centers(self, positions: np.ndarray) -> np.ndarray:
        """Return the center of mass of each bead's molecule, in the shape (..., beads, 3)."""
        centers = np.empty(positions.shape)
        for species in self.species:
            weights = species.mapping.masses / species.mapping.masses.sum()
            copy_centers = np.einsum("b,...cbx->...cx", weights, positions[..., species.beads, :])
            centers[..., species.beads, :] = copy_centers[..., None, :]
        return centers

    def without_annotations(self) -> Mapping:
        """Return these beads on `Molecule.without_annotations`, as job identities hash them."""
        return replace(self, molecule=self.molecule.without_annotations())

    def with_type_names(self, type_names: tuple[str, ...]) -> Mapping:
        """Return these beads with `type_indices` that refer to a force field's `type_names`."""
        return self if self.type_names == type_names else replace(self, bead_type_names=type_names)

    def with_shared_types(self) -> Mapping:
        """Return these beads with MoINN's variants of each formula merged into one type.

        The variants are numbered within one system, so they are not comparable between systems.
        """
        if not self.mapping_scheme.startswith("moinn"):
            return self
        return replace(self, types=tuple(name.partition("_")[0] for name in self.types))

    def format_bead(self, bead: int) -> str:
        """Return a bead's index and type for a message, such as "3 (CH3)"."""
        return f"{bead} ({self.types[bead]})"

    def backbone_dihedrals(self) -> dict[str, np.ndarray]:
        """Return the beads of φ and ψ, shape (2, 4), by residue label, such as "ALA2".

        They are the bead of the Cα atom and the next two backbone beads on either side.
        """
        dihedrals, atom_to_bead = {}, self.atom_to_bead
        for path in self.molecule.find_backbone_paths():
            alpha_carbon = path[3]
            chain = list(dict.fromkeys(atom_to_bead[atom] for atom in path if atom in atom_to_bead))
            middle = chain.index(atom_to_bead[alpha_carbon]) if alpha_carbon in atom_to_bead else 0
            if 2 <= middle < len(chain) - 2:
                beads = chain[middle - 2 : middle + 3]
                residue = self.molecule.format_atom_label(alpha_carbon).partition(":")[0]
                dihedrals[residue] = np.array([beads[:4], beads[1:]])
        return dihedrals

    def position_matrix(self) -> np.ndarray:
        """Return the matrix (beads, atoms) that maps atom positions to bead positions."""
        return self.build_position_map().toarray()

    def build_position_map(self) -> sparse.csr_array:
        """Return `position_matrix` as a sparse matrix."""
        beads, atoms = list(self.atom_to_bead.values()), list(self.atom_to_bead)
        weights = self.molecule.masses[atoms] / self._masses[beads]
        return sparse.csr_array((weights, (beads, atoms)), shape=(len(self), len(self.molecule)))

    def to_manifest(self) -> dict[str, Any]:
        """Return the mapping under the keys of the file format."""
        optional_entries = {"rule": self.mapping_scheme, "vocabulary": self.bead_type_names}
        return {name: value for name, value in optional_entries.items() if value} | {
            "molecule": self.molecule.to_manifest(),
            "groups": self.groups,
            "types": self.types,
            # These two follow from the rest, and are stored for other programs.
            "masses": self.masses.tolist(),
            "bonds": self.bonds,
        }

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Mapping:
        """Return the mapping that `to_manifest` stored."""
        return cls(
            Molecule.from_manifest(manifest["molecule"]),
            tuple(map(tuple, manifest["groups"])),
            tuple(manifest["types"]),
            manifest.get("rule", ""),
            tuple(manifest.get("vocabulary", ())),
        )


def format_bead_formula(numbers: Sequence[int]) -> str:
    """Return the formula that names a bead type: elements by atomic number, with hydrogen last."""
    counts = sorted(Counter(numbers).items(), key=lambda item: (item[0] == 1, item[0]))
    return "".join(f"{chemical_symbols[z]}{count if count > 1 else ''}" for z, count in counts)
