"""The moieties of a library of molecules, and their statistics."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from rdkit import Chem

from cgplugin.cg.mapping import format_bead_formula
from cgplugin.chemistry.lewis import build_skeleton
from cgplugin.chemistry.structure import Structure
from cgplugin.io.libraries import Library
from cgplugin.moinn.moieties import Groups, beads, group_moieties, hard_types
from cgplugin.molecule import Molecule

RING_SIZES = (5, 6, 7)
RING_KINDS = ("aromatic", "saturated")
_SATURATED_DEGREES = {6: 4, 7: 3, 8: 2, 15: 3, 16: 2}  # by atomic number


class Ring(NamedTuple):
    """One aromatic or saturated ring."""

    kind: str
    types: tuple[int, ...]  # of the ring atoms
    moiety_count: int  # of the moieties that contain a ring atom


class MoietyFrequency(NamedTuple):
    """How often a type forms a moiety of one formula."""

    type: int
    moiety: str  # the formula
    occurrences: int
    atoms: int  # the number of atoms in all occurrences
    share: float  # `atoms` as a fraction of all atoms of the type


class RingMeans(NamedTuple):
    """The mean numbers of `types` and `moieties` in the rings of one kind and size."""

    kind: str
    size: int | str  # a number of atoms, or "all"
    rings: int  # the number of such rings
    types: float
    moieties: float


@dataclass(frozen=True, slots=True)
class MoleculeAssignment:
    """The types of one molecule's atoms, and its moieties and beads as tuples of atom indices."""

    entry: Structure
    types: np.ndarray  # (N,)
    moieties: Groups
    beads: Groups
    rings: list[Ring]

    @classmethod
    def from_assignments(
        cls, entry: Structure, assignments: np.ndarray, bead_size: int | None = None
    ) -> Self:
        """Group the atoms of `entry` by their soft type `assignments` (N, K)."""
        bonds = tuple(zip(*entry.bonds.tolist(), strict=True))
        molecule = Molecule(tuple(entry.numbers.tolist()), (), (), (), bonds)
        types = hard_types(assignments, molecule)
        moieties = group_moieties(types, bonds)
        moiety_of = {atom: index for index, moiety in enumerate(moieties) for atom in moiety}
        rings = [
            Ring(kind, tuple(types[list(atoms)].tolist()), len({moiety_of[atom] for atom in atoms}))
            for kind, atoms in _classify_rings(entry)
        ]
        return cls(entry, types, moieties, beads(types, molecule, bead_size)[0], rings)

    def formula(self, atoms: Sequence[int]) -> str:
        """Return the chemical formula of the atoms with these indices, such as "CH3"."""
        return format_bead_formula(self.entry.numbers[list(atoms)].tolist())


def _classify_rings(entry: Structure) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Bond perception is slow, so it runs only if a ring can be aromatic."""
    numbers = entry.numbers.tolist()
    degrees = np.bincount(entry.bonds.ravel(), minlength=len(numbers)).tolist()
    heavy_bonds = entry.bonds[:, (entry.numbers[entry.bonds] > 1).all(0)]
    lewis = None
    for ring in map(tuple, Chem.GetSymmSSSR(build_skeleton(entry.numbers, heavy_bonds))):
        if len(ring) not in RING_SIZES:
            continue
        if all(degrees[atom] >= _SATURATED_DEGREES.get(numbers[atom], 4) for atom in ring):
            yield "saturated", ring
        elif all(degrees[atom] < 4 for atom in ring):
            lewis = lewis or entry.with_bond_orders()
            bonds = map(lewis.GetBondBetweenAtoms, ring, (*ring[1:], ring[0]))
            if all(bond and bond.GetIsAromatic() for bond in bonds):
                yield "aromatic", ring


@dataclass
class MoietyStatistics:
    """The assignment of each entry of a library, and aggregates over all entries."""

    library: Library
    molecules: list[MoleculeAssignment]

    @cached_property
    def atoms_of_type(self) -> dict[int, int]:
        """The number of atoms of each type that occurs, in descending order."""
        counts = np.bincount(np.concatenate([molecule.types for molecule in self.molecules]))
        return dict((+Counter(dict(enumerate(counts.tolist())))).most_common())

    @cached_property
    def common(self) -> dict[int, list[MoietyFrequency]]:
        """The moieties of each type by formula, in descending order of their total atom count."""
        counts: Counter[tuple[int, tuple[int, ...]]] = Counter()
        for molecule in self.molecules:
            types, numbers = molecule.types.tolist(), molecule.entry.numbers.tolist()
            counts.update(
                (types[moiety[0]], tuple(sorted(numbers[atom] for atom in moiety)))
                for moiety in molecule.moieties
            )
        rows: dict[int, list[MoietyFrequency]] = {label: [] for label in self.atoms_of_type}
        for (label, elements), count in counts.items():
            formula, atom_count = format_bead_formula(elements), count * len(elements)
            fraction = atom_count / self.atoms_of_type[label]
            rows[label].append(MoietyFrequency(label, formula, count, atom_count, fraction))
        return {label: sorted(rows[label], key=lambda row: -row.atoms) for label in rows}

    def find_largest_moieties(self, count: int) -> list[tuple[MoleculeAssignment, tuple[int, ...]]]:
        """Return a molecule and atom indices for the `count` largest (type, formula) pairs."""
        pairs = [(molecule, moiety) for molecule in self.molecules for moiety in molecule.moieties]
        examples: dict[tuple, tuple[MoleculeAssignment, tuple[int, ...]]] = {}
        for molecule, moiety in sorted(pairs, key=lambda pair: -len(pair[1])):
            key = molecule.types[moiety[0]], molecule.formula(moiety)
            examples.setdefault(key, (molecule, moiety))
            if len(examples) == count:
                break
        return list(examples.values())

    def get_rings(self, kind: str) -> list[Ring]:
        """Return the rings of all molecules that are of `kind`, one of `RING_KINDS`."""
        return [ring for molecule in self.molecules for ring in molecule.rings if ring.kind == kind]

    @cached_property
    def ring_means(self) -> list[RingMeans]:
        """The mean numbers of types and moieties in a ring, by its kind and size."""
        counts = defaultdict(list)
        for kind in RING_KINDS:
            for ring in self.get_rings(kind):
                for size in (len(ring.types), "all"):
                    counts[kind, size].append((len(set(ring.types)), ring.moiety_count))
        rows = (RingMeans(*key, len(c), *np.mean(c, axis=0).tolist()) for key, c in counts.items())
        return sorted(rows, key=lambda row: (row.kind, str(row.size)))

    def compute_ring_type_fractions(self, kind: str) -> dict[int, float]:
        """Return each type's fraction of the atoms in rings of `kind`, in descending order."""
        counts = Counter(label for ring in self.get_rings(kind) for label in ring.types)
        return {label: count / counts.total() for label, count in counts.most_common()}
