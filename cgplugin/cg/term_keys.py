"""The keys that assign prior tables to terms, and their text form in model files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from typing import Literal, NamedTuple

from cgplugin.cg.mapping import Mapping
from cgplugin.cg.terms import BEAD_COUNT_BY_KIND, Beads, hash_topology
from cgplugin.errors import InputError

type MatchLevel = Literal["residue", "types", "backbone", "axis"]

_BACKBONE_ATOM_NAMES = {"N", "CA", "C", "O", "CB", "CH3"}
# The text form of each level: its phrase, and a pattern whose three groups are a `Site`.
_STORED_LEVELS: dict[MatchLevel, tuple[str, str]] = {
    "residue": ("in", r"(.*?)(?:([+-]\d+)|=(.*?))"),
    "types": ("of types", r"()()(.*?)"),
    "backbone": ("of the backbone", r"(\w+)([+-]\d+)?()"),
    "axis": ("about", r"()()(.*?)"),
}


@dataclass(frozen=True)
class MoleculeKey:
    """The key of one term of one molecule, which applies to every copy of that molecule."""

    topology_hash: str  # from `hash_topology`
    kind: str  # "bond", "angle", "improper", "dihedral" or "contact"
    beads: Beads  # indices within the molecule


class Site(NamedTuple):
    """The properties of one bead that a `SharedKey` matches. The others keep their defaults."""

    atom_name: str = ""  # of the bead's first heavy atom
    residue_offset: int = 0  # from the term's central residue
    bead_type: str = ""


@dataclass(frozen=True)
class SharedKey:
    """The key of the chemically equivalent terms of any molecules.

    From the most to the least specific, `level` matches the same atoms around the same residue
    ("residue"), the same bead types ("types"), the same protein backbone atoms ("backbone"), or
    the types of a dihedral's two central beads ("axis"). Reversed `sites` give an equal key, except
    for an improper, whose sign depends on their order.
    """

    kind: str  # "bond", "angle", "improper" or "dihedral"
    level: MatchLevel
    sites: tuple[Site, ...]
    residue_name: str = ""  # of the central residue, at the level "residue"

    def __post_init__(self) -> None:
        if self.kind != "improper":
            object.__setattr__(self, "sites", min(self.sites, self.sites[::-1]))


type TermKey = MoleculeKey | SharedKey


def has_shared_keys(key_groups: Iterable[Iterable[TermKey]]) -> bool:
    """Return whether any key in any of the groups is a `SharedKey`."""
    return any(isinstance(key, SharedKey) for keys in key_groups for key in keys)


class TermKeyBuilder:
    """Build the keys of one molecule's terms: shared keys if `is_shared`, else molecule keys."""

    def __init__(self, mapping: Mapping, is_shared: bool) -> None:
        self._mapping, self._is_shared = mapping, is_shared
        self.topology_hash = hash_topology(mapping)
        numbers = mapping.molecule.numbers
        self._representative_atoms = [
            min(group, key=lambda atom: numbers[atom] == 1) for group in mapping.groups
        ]

    def build_keys(self, kind: str, beads: Beads) -> list[TermKey]:
        """Return the keys under which a term's table may be found, the most specific first."""
        if not self._is_shared:
            return [MoleculeKey(self.topology_hash, kind, beads)]
        molecule = self._mapping.molecule
        atoms = [self._representative_atoms[bead] for bead in beads]
        central_atoms = atoms[:1] if kind == "improper" else atoms[1:-1] or atoms
        anchor = max(central_atoms, key=molecule.residues.__getitem__)
        atom_sites = tuple(
            Site(molecule.names[atom], molecule.residues[atom] - molecule.residues[anchor])
            for atom in atoms
        )
        type_sites = tuple(Site(bead_type=self._mapping.types[bead]) for bead in beads)
        residue_sites = tuple(
            site if site.residue_offset else site._replace(bead_type=type_site.bead_type)
            for site, type_site in zip(atom_sites, type_sites, strict=True)
        )
        keys: list[TermKey] = [
            SharedKey(kind, "residue", residue_sites, molecule.residue_names[anchor]),
            SharedKey(kind, "types", type_sites),
        ]
        if all(site.atom_name in _BACKBONE_ATOM_NAMES for site in atom_sites):
            keys.append(SharedKey(kind, "backbone", atom_sites))
        return [*keys, SharedKey(kind, "axis", type_sites[1:3])] if kind == "dihedral" else keys


def format_key(key: TermKey) -> str:
    """Return the text that a model file stores for `key`, such as "bond in ALA CA-1 CA=ALA"."""
    if isinstance(key, MoleculeKey):
        term = map(str, key.beads) if key.kind == "contact" else [key.kind, str(key.beads)]
        return " ".join([key.topology_hash, *term])
    labels = [_format_site(site, key.level) for site in key.sites]
    labels = labels if key.kind == "improper" else min(labels, labels[::-1])
    residue = [key.residue_name] if key.level == "residue" else []
    return " ".join([key.kind, _STORED_LEVELS[key.level][0], *residue, *labels])


def _format_site(site: Site, level: MatchLevel) -> str:
    if site.residue_offset:
        return f"{site.atom_name}{site.residue_offset:+d}"
    return ("=" if level == "residue" else "").join([site.atom_name, site.bead_type])


def parse_key(text: str) -> TermKey:
    """Return the key that `format_key` wrote as `text`."""
    if match := re.fullmatch(r"([0-9a-f]{8}) (?:([a-z]+) )?([(\d][\d, ]*\)?)", text):
        beads = tuple(map(int, re.findall(r"\d+", match[3])))
        return MoleculeKey(match[1], match[2] or "contact", beads)
    kind, _, description = text.partition(" ")
    for level, (phrase, site_pattern) in _STORED_LEVELS.items():
        site_count = 2 if level == "axis" else BEAD_COUNT_BY_KIND.get(kind, 0)
        residue_pattern = " (.*?)" if level == "residue" else "()"
        pattern = phrase + residue_pattern + f" {site_pattern}" * site_count
        if kind in BEAD_COUNT_BY_KIND and (match := re.fullmatch(pattern, description)):
            residue_name, *fields = match.groups("")
            sites = tuple(
                Site(atom_name, int(offset or 0), bead_type)
                for atom_name, offset, bead_type in batched(fields, 3)
            )
            return SharedKey(kind, level, sites, residue_name)
    raise InputError(f"the model has the unknown prior table key {text!r}; upgrade cgplugin")
