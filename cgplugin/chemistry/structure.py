"""Atoms with coordinates, and the assignment of fragments and their charges."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, chemical_symbols, covalent_radii

from cgplugin.chemistry.bonding import find_covalent_pairs
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.numerics.graphs import find_components, group_indices_by_label

_MIN_RELATIVE_DISTANCE = 0.65  # of the sum of covalent radii; a triple bond has 0.77
_UNASSIGNED = np.empty(0, int)
CHARGE_HINT = "set `charge`, or write charge= in an XYZ comment, or set atoms.info['charge']"


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Structure:
    """Atoms with coordinates: a small molecule, a library entry, or the system of a topology file.

    It consists of arrays, so that millions fit in memory; `molecule` is derived on demand. A
    fragment is a connected component of the bond graph. Only `assemble_structure` assigns fragments
    and their charges, which the multipole model requires.
    """

    name: str
    numbers: np.ndarray  # (N,)
    positions: np.ndarray  # (N, 3) in Å, or (0, 3) for a topology file without coordinates
    bonds: np.ndarray  # (2, B)
    fragments: np.ndarray = field(default_factory=lambda: _UNASSIGNED)  # (N,), zero-based
    fragment_charges: np.ndarray = field(default_factory=lambda: _UNASSIGNED)  # (F,), integers
    notes: tuple[str, ...] = ()  # what was added to the input or assumed
    lewis: Any = None  # the RDKit molecule, if the input had bond orders; in a library, its bytes
    atom_names: tuple[str, ...] = ()  # if the input had them

    # Set by the readers of PDB and topology files.
    explicit_molecule: Molecule | None = None
    has_all_bonds: bool = True  # if not, the rest must be inferred from coordinates
    cell: np.ndarray | None = None  # (3, 3) in Å
    topology: Any = None  # the OpenMM topology, without box vectors
    source: Path | None = None  # the absolute path of the file, which no job may replace

    # Set by the reader of libraries.
    number: int = 0  # the one-based index of the record
    specified_charge: float | None = None
    energy: float | None = None  # eV

    @classmethod
    def from_molecule(
        cls, molecule: Molecule, positions: np.ndarray, path: Path, **fields: Any
    ) -> Structure:
        """Return `molecule` at `positions`, as read from the file `path`, with other `fields`."""
        numbers, bonds = np.array(molecule.numbers, int), np.array(molecule.bonds, int)
        fields |= {"explicit_molecule": molecule, "source": path.absolute()}
        return cls(str(path), numbers, positions, bonds.reshape(-1, 2).T, **fields)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def molecule(self) -> Molecule:
        """The topology that the file specified, or else one with a single unnamed residue."""
        if self.explicit_molecule is not None:
            return self.explicit_molecule
        atoms = self.with_bond_orders().GetAtoms() if self.lewis else ()
        return Molecule(
            tuple(self.numbers.tolist()),
            tuple(self.get_unique_atom_names()),
            (0,) * len(self),
            ("UNK",) * len(self),
            sorted_bonds(self.bonds.T.tolist()),
            formal_charges=tuple(atom.GetFormalCharge() for atom in atoms),
        )

    @property
    def charge(self) -> int:
        """The total charge: that of the fragments if assigned, or else the specified one, or 0."""
        return int(self.specified_charge or self.fragment_charges.sum())

    @property
    def center_of_mass(self) -> np.ndarray:
        """The center of mass (3,) in Å."""
        return np.average(self.positions, axis=0, weights=atomic_masses[self.numbers])

    def atoms(self) -> Atoms:
        """Return the atoms for ASE, with the name and any known total charge in `info`."""
        charge = self.charge if len(self.fragments) else self.specified_charge
        info = {"name": self.name} | ({} if charge is None else {"charge": charge})
        pbc = self.cell is not None and self.cell.any(axis=1)
        return Atoms(self.numbers, self.positions, cell=self.cell, pbc=pbc, info=info)

    def with_bond_orders(self) -> Any:
        """Return an RDKit molecule with the input's bond orders, or else with perceived ones.

        If no Lewis structure exists, as for a radical, all bonds are single.
        """
        from rdkit import Chem  # coarse-graining does not load RDKit

        from cgplugin.chemistry.inputs import to_structure
        from cgplugin.chemistry.lewis import build_lewis_structure, build_skeleton

        if self.lewis:
            return Chem.Mol(self.lewis)
        with suppress(InputError):
            return build_lewis_structure(to_structure(self.atoms()))
        skeleton = build_skeleton(self.numbers, self.bonds)
        skeleton.UpdatePropertyCache(strict=False)
        return skeleton.GetMol()

    def format_fragment_formula(self, fragment: int) -> str:
        """Return the Hill formula of the fragment with this index."""
        return format_hill_formula(self.numbers[self.fragments == fragment])

    def format_atom_label(self, atom: int) -> str:
        """Return a label such as "atom 3 (O)", with a one-based index."""
        return _format_atom_label(self.numbers, atom)

    def list_fragment_atoms(self) -> list[np.ndarray]:
        """Return the atom indices of each fragment."""
        return group_indices_by_label(self.fragments)

    def get_unique_atom_names(self) -> list[str]:
        """Return the input's atom names if they are valid and distinct, or else C1, C2, O1, ..."""
        valid = {name for name in self.atom_names if re.fullmatch(r"[\w'*+-]{1,8}", name, re.ASCII)}
        if len(valid) == len(self):
            return list(self.atom_names)
        counters = {number: count(1) for number in self.numbers.tolist()}
        return [f"{chemical_symbols[z]}{next(counters[z])}" for z in self.numbers.tolist()]

    def has_same_bonds(self, other: Structure) -> bool:
        """Return whether `other` has the same bonds, in any order."""
        return sorted_bonds(self.bonds.T.tolist()) == sorted_bonds(other.bonds.T.tolist())


def assemble_structure(
    name: str,
    numbers: np.ndarray,
    positions: np.ndarray,
    charge: float | None = None,
    atom_charges: np.ndarray | None = None,
    bonds: np.ndarray | None = None,
) -> Structure:
    """Return a closed-shell structure with its fragments and their charges assigned.

    `charge` is the total charge. `atom_charges` (N,), formal or partial, determine each fragment's
    charge. Without `bonds` (2, B), they are inferred from `positions` (N, 3) in Å.
    """
    numbers, positions = np.array(numbers, dtype=int), np.array(positions, dtype=float)
    if not len(numbers):
        raise InputError("the molecule has no atoms")
    inferred_bonds = touching_pairs(numbers, positions)
    bonds = inferred_bonds if bonds is None else bonds
    fragments = np.empty_like(numbers)
    for fragment, atoms in enumerate(find_components(len(numbers), bonds.T.tolist())):
        fragments[list(atoms)] = fragment
    if atom_charges is not None and np.any(atom_charges):
        charges = _sum_atom_charges(numbers, fragments, atom_charges, charge)
    else:
        total = 0 if charge is None else parse_total_charge(charge)
        charges = _distribute_total_charge(numbers, fragments, total)
    for index in np.flatnonzero((np.bincount(fragments, numbers) - charges) % 2):
        raise _create_open_shell_error(numbers[fragments == index], charges[index])
    return Structure(name, numbers, positions, bonds, fragments, charges)


def touching_pairs(numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the pairs (2, B) within bonding distance. Raise `InputError` if two atoms overlap."""
    radii = covalent_radii[numbers]
    pairs, distances = find_covalent_pairs(radii, positions)
    radius_sums = radii[pairs].sum(axis=0)
    if (distances < _MIN_RELATIVE_DISTANCE * radius_sums).any():
        closest = np.argmin(distances / radius_sums)
        first, second = (_format_atom_label(numbers, atom) for atom in pairs[:, closest])
        raise InputError(
            f"{first} and {second} overlap, {distances[closest]:.2f} Å apart; "
            "expected a 3D geometry in units of Å, without duplicate atoms"
        )
    return pairs


def parse_total_charge(charge: Any) -> int:
    """Return `charge` as an integer. Raise `InputError` if it has no integer value."""
    with suppress(TypeError, ValueError):
        if float(charge).is_integer():
            return int(float(charge))
    raise InputError(f"the total charge must be a whole number, got {charge}")


def format_hill_formula(numbers: np.ndarray) -> str:
    """Return the formula in Hill order: C, H and the rest, or all alphabetically without carbon."""
    counts = Counter(chemical_symbols[number] for number in numbers.tolist())
    leading = ("C", "H") if "C" in counts else ()
    symbols = sorted(counts, key=lambda symbol: (symbol not in leading, symbol))
    return "".join(symbol + str(counts[symbol]) * (counts[symbol] > 1) for symbol in symbols)


def _sum_atom_charges(
    numbers: np.ndarray, fragments: np.ndarray, atom_charges: np.ndarray, total: float | None
) -> np.ndarray:
    sums = np.bincount(fragments, atom_charges)
    for fragment in np.flatnonzero(~(np.abs(sums - sums.round()) < 0.1)):
        raise InputError(
            f"the atoms' charges on {format_hill_formula(numbers[fragments == fragment])} add up "
            f"to {sums[fragment]:.2f}; expected an integer charge for each fragment"
        )
    charges = sums.round().astype(int)
    if total is not None and parse_total_charge(total) != charges.sum():
        raise InputError(
            f"the total charge is given as {total}, but the atoms' charges add up to "
            f"{charges.sum()}; correct or remove one of them"
        )
    return charges


def _distribute_total_charge(numbers: np.ndarray, fragments: np.ndarray, total: int) -> np.ndarray:
    """Assign ±1 to each fragment with an odd proton count, if that accounts for `total`."""
    parities = np.bincount(fragments, numbers).astype(int) % 2
    if len(parities) == 1:
        return np.array([total])
    if parities.sum() == abs(total):
        return parities * np.sign(total)
    if (parities.sum() + total) % 2:
        raise _create_open_shell_error(numbers, total)
    raise InputError(
        f"a total charge of {total} leaves the charges of the {len(parities)} fragments ambiguous, "
        "or a bond is broken; specify formal charges in an SDF or SMILES, an initial_charges "
        "column in extended XYZ, or atoms.set_initial_charges()"
    )


def _create_open_shell_error(numbers: np.ndarray, charge: int) -> InputError:
    return InputError(
        f"{format_hill_formula(numbers)} with charge {charge} has an odd number of electrons: it "
        f"is a radical, which is unsupported, lacks hydrogens, or has another charge; {CHARGE_HINT}"
    )


def _format_atom_label(numbers: np.ndarray, atom: int) -> str:
    return f"atom {atom + 1} ({chemical_symbols[numbers[atom]]})"
