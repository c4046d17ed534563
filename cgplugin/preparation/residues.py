"""Editable residues, and their conversion from and to OpenMM topologies and PDB text."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from openmm import app, unit

from cgplugin.chemistry.structure import Structure
from cgplugin.io.pdb import set_topology_cell

MAX_LINK_LENGTH = 2.2  # Å; a longer bond between consecutive residues is a chain break
_MAX_LISTED_LABELS = 20


class Atom(NamedTuple):
    """An atom's atomic number, position (3,) in Å and formal charge."""

    number: int
    position: np.ndarray
    charge: int = 0


@dataclass(eq=False)
class Residue:
    """A residue whose atoms are keyed by name, in the order in which they are written."""

    name: str
    chain_id: str
    number: int
    insertion_code: str = " "
    atoms: dict[str, Atom] = field(default_factory=dict)
    bonds: list[tuple[str, str]] = field(default_factory=list)  # unless its name implies them
    variant: str | None = None  # a protonation state that `Modeller.addHydrogens` knows

    def __getitem__(self, name: str) -> np.ndarray:
        return self.atoms[name].position

    def __str__(self) -> str:
        return " ".join(f"{self.name} {self.chain_id} {self.number}{self.insertion_code}".split())

    @property
    def numbers(self) -> np.ndarray:
        """The atomic numbers (N,)."""
        return np.array([atom.number for atom in self.atoms.values()], int)

    @property
    def positions(self) -> np.ndarray:
        """The positions (N, 3) in Å."""
        return np.array([atom.position for atom in self.atoms.values()]).reshape(-1, 3)

    def has_atoms(self, *names: str) -> bool:
        """Return whether the residue has an atom of each of these names."""
        return all(name in self.atoms for name in names)

    def add_atom(self, name: str, atom: Atom) -> None:
        """Append `atom`. If `name` is taken, the atom is named after its element and a counter."""
        index = 0
        while name in self.atoms:
            index += 1
            name = f"{app.Element.getByAtomicNumber(atom.number).symbol}{index}"
        self.atoms[name] = atom


type Chain = list[Residue]
type Link = tuple[Residue, str, Residue, str]  # a bond between two residues, by atom names


def list_residues(structure: Structure, positions: np.ndarray) -> list[Residue]:
    """Return the residues of a PDB file's `structure`, at `positions` (N, 3) in Å."""
    residues, numbers = [], structure.numbers.tolist()
    for source in structure.topology.residues():
        residue = Residue(source.name, source.chain.id, int(source.id), source.insertionCode)
        for atom in source.atoms():
            index = atom.index
            residue.add_atom(
                atom.name, Atom(numbers[index], positions[index], atom.formalCharge or 0)
            )
        residues.append(residue)
    return residues


def create_topology(
    chains: Iterable[Chain], links: Iterable[Link] = ()
) -> tuple[app.Topology, np.ndarray]:
    """Return the topology of `chains`, with standard bonds and `links`, and positions in Å."""
    topology, atoms, positions, bonds = app.Topology(), {}, [], list(links)
    for residues in chains:
        chain = topology.addChain(residues[0].chain_id)
        for residue in residues:
            parent = topology.addResidue(
                residue.name, chain, str(residue.number), residue.insertion_code
            )
            for name, (number, position, charge) in residue.atoms.items():
                element = app.Element.getByAtomicNumber(number) if number else None
                atoms[residue, name] = topology.addAtom(name, element, parent, None, charge or None)
                positions.append(position)
            bonds += [(residue, first, residue, second) for first, second in residue.bonds]
    topology.createStandardBonds()
    for bond in bonds:
        topology.addBond(atoms[bond[:2]], atoms[bond[2:]])
    return topology, np.array(positions)


def format_pdb(
    chains: Sequence[Chain], links: Sequence[Link] = (), cell: np.ndarray | None = None
) -> str:
    """Return PDB text with the chains' IDs and residue numbers, and a `cell` (3, 3) in Å."""
    topology, positions = create_topology(chains, links)
    text = io.StringIO()
    app.PDBFile.writeHeader(set_topology_cell(topology, cell), text)
    app.PDBFile.writeModel(topology, positions * unit.angstrom, text, keepIds=True)
    lines = text.getvalue().splitlines()
    serials = [line[6:11] for line in lines if line.startswith(("ATOM", "HETATM"))]
    for first, second in topology.bonds():  # OpenMM omits the bond that closes a cyclic peptide
        if (first.name, second.name) == ("C", "N") and first.residue.index > second.residue.index:
            text.write(f"CONECT{serials[first.index]}{serials[second.index]}\n")
            text.write(f"CONECT{serials[second.index]}{serials[first.index]}\n")
    app.PDBFile.writeFooter(topology, text)
    return text.getvalue().partition("\n")[2]  # the first line has the date


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 residue" or "1,200 residues"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_labels(items: Sequence[object]) -> str:
    """Return the first `items`, separated by commas, and the number of the others."""
    text = ", ".join(map(str, items[:_MAX_LISTED_LABELS]))
    omitted_count = len(items) - _MAX_LISTED_LABELS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
