"""The chain, residue, name and element of each bead, taken from one of its atoms."""

import re
from collections import Counter, defaultdict
from itertools import count
from string import ascii_uppercase
from typing import NamedTuple

from ase.data import chemical_symbols

from cgplugin.cg.mapping import Mapping

_NAME_PRIORITIES = {"C": 0, "N": 1}  # the backbone atoms by which other tools find φ and ψ
_INSERTION_CODES = ("", *ascii_uppercase)


class BeadLabel(NamedTuple):
    """The identifiers of a bead. Its names have at most 4 characters, as in a PDB file."""

    chain_id: str
    residue_name: str
    residue_number: int
    insertion_code: str
    name: str  # unique within the residue
    symbol: str  # of the element

    def format_residue(self, has_chain: bool = False) -> str:
        """Return a label such as "ALA12", or "B:ALA12" if `has_chain`."""
        prefix = f"{self.chain_id}:" * has_chain
        return f"{prefix}{self.residue_name}{self.residue_number}{self.insertion_code}"


def label_beads(mapping: Mapping) -> list[BeadLabel]:
    """Return the label of each bead, which is that of its Cα atom or of another heavy atom.

    Without stored chain IDs and residue numbers, the chain is A and residues count from 1. A
    residue whose number is already in use continues the numbering of its chain, unless it follows
    that residue in the same molecule, where it gets an insertion code.
    """
    molecule, molecule_indices = mapping.molecule, mapping.molecule_indices.tolist()
    sites: dict[int, tuple[int, str, str]] = {}  # by bead: its atom, residue name and name
    for species, names in zip(mapping.species, name_species_beads(mapping), strict=True):
        for copies, group, pair in zip(species.beads.T, species.mapping.groups, names, strict=True):
            offset = group.index(_select_atom(species.mapping, group))
            sites |= {bead: (mapping.groups[bead][offset], *pair) for bead in copies.tolist()}
    labels = []
    identifiers: dict[tuple[int, int], tuple[int, str]] = {}  # by molecule and residue index
    used_numbers: dict[str, set[int]] = defaultdict(set)
    max_numbers: dict[str, int] = {}
    previous_key, number, repeat_count = None, 0, 0
    for bead, (atom, residue_name, name) in sorted(sites.items()):
        chain_id = _sanitize_name(molecule.chain_ids[atom] if molecule.chain_ids else "") or "A"
        residue = molecule_indices[bead], molecule.residues[atom]
        if residue not in identifiers:
            stored = molecule.residue_numbers[atom] if molecule.residue_numbers else residue[1] + 1
            key = residue[0], chain_id, stored
            repeat_count = (repeat_count + 1) % len(_INSERTION_CODES) if key == previous_key else 0
            if not repeat_count:
                number = max_numbers[chain_id] + 1 if stored in used_numbers[chain_id] else stored
                used_numbers[chain_id].add(number)
                max_numbers[chain_id] = max(number, max_numbers.get(chain_id, number))
            identifiers[residue], previous_key = (number, _INSERTION_CODES[repeat_count]), key
        symbol = chemical_symbols[molecule.numbers[atom] or 6]  # readers reject unknown elements
        labels.append(BeadLabel(chain_id, residue_name, *identifiers[residue], name, symbol))
    return labels


def name_species_beads(mapping: Mapping) -> list[tuple[tuple[str, str], ...]]:
    """Return the (residue name, bead name) of the beads of each of `mapping.species`.

    Species that atom names do not distinguish have their beads named by type.
    """
    names = [_name_beads(species.mapping, False) for species in mapping.species]
    counts = Counter(names)
    return [
        _name_beads(species.mapping, True) if counts[species_names] > 1 else species_names
        for species, species_names in zip(mapping.species, names, strict=True)
    ]


def _name_beads(mapping: Mapping, uses_types: bool) -> tuple[tuple[str, str], ...]:
    molecule = mapping.molecule
    atoms = [_select_atom(mapping, group) for group in mapping.groups]
    keys = [
        (molecule.residues[atom], _sanitize_name(name if uses_types else molecule.names[atom]))
        for atom, name in zip(atoms, mapping.types, strict=True)
    ]
    counts, names = Counter(keys), []
    serials: dict[tuple[int, str], count] = defaultdict(lambda: count(1))
    for atom, (residue, name) in zip(atoms, keys, strict=True):
        if counts[residue, name] > 1 or not name:
            stem = name or "B"
            candidates = (f"{stem[: 4 - len(str(n))]}{n}" for n in serials[residue, stem])
            name = next(c for c in candidates if (residue, c) not in counts)
            counts[residue, name] = 1
        names.append((_sanitize_name(molecule.residue_names[atom]) or "UNK", name))
    return tuple(names)


def _select_atom(mapping: Mapping, group: tuple[int, ...]) -> int:
    """Return the Cα atom of `group`, or else a heavy atom in its first residue."""
    molecule = mapping.molecule
    return min(
        group,
        key=lambda atom: (
            molecule.names[atom] != "CA",
            molecule.numbers[atom] == 1,
            molecule.residues[atom],
            _NAME_PRIORITIES.get(molecule.names[atom], len(_NAME_PRIORITIES)),
        ),
    )


def _sanitize_name(name: str) -> str:
    """Return the first 4 printable ASCII characters of `name`."""
    return re.sub("[^!-~]", "", name)[:4]
