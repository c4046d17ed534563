"""The bonded terms that a molecule needs, and the hash that identifies its bead topology."""

import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import combinations, permutations

from cgplugin.cg.mapping import Mapping
from cgplugin.numerics.graphs import build_adjacency_lists

Beads = tuple[int, ...]
# Each kind of term, and the roles (the keys of a `Prior`) that its tables can have.
ROLES_BY_KIND = {
    "bond": ("bonds",),
    "angle": ("angles",),
    "improper": ("impropers",),
    "dihedral": ("stiff_dihedrals", "torsions"),
}
BEAD_COUNT_BY_KIND = {"bond": 2, "angle": 3, "improper": 4, "dihedral": 4}


def enumerate_bonded_terms(mapping: Mapping) -> Iterator[tuple[str, list[Beads]]]:
    """Yield the kind of each bonded term, and the bead tuples of which any one can define it."""
    neighbors = build_adjacency_lists(len(mapping), mapping.bonds)
    for bond in mapping.bonds:
        yield "bond", [bond]
    for j, row in enumerate(neighbors):
        for i, k in combinations(row, 2):
            yield "angle", [(i, j, k)]
    # Around a bead with three or more neighbors, an improper fixes the chirality or planarity.
    for j, row in enumerate(neighbors):
        for a, b, c in combinations(row, 3):
            yield "improper", [(j, a, b, c), (j, b, c, a), (j, c, a, b)]
    for j, k in mapping.bonds:
        ends = ((i, m) for i in neighbors[j] for m in neighbors[k])
        candidates: list[Beads] = [(i, j, k, m) for i, m in ends if len({i, j, k, m}) == 4]
        if candidates:
            yield "dihedral", candidates


def enumerate_orderings(kind: str, candidates: list[Beads]) -> list[Beads]:
    """Return `candidates`, followed for an improper by every order of its three outer beads.

    An improper's table may come from a molecule that lists the neighbors in another order.
    """
    if kind != "improper":
        return candidates
    center, *outer_beads = candidates[0]
    return candidates + [(center, *order) for order in permutations(outer_beads)]


def hash_topology(mapping: Mapping) -> str:
    """Return a checksum of a molecule's bead types, bonds and elements. Model files store it."""
    topology = mapping.types, mapping.bonds, sorted(mapping.molecule.numbers)
    return f"{zlib.crc32(json.dumps(topology).encode()):08x}"


def hash_species(mapping: Mapping) -> frozenset[str]:
    """Return the `hash_topology` of each molecular species of a system."""
    return frozenset(hash_topology(species.mapping) for species in mapping.species)


def has_multiple_species_sets(mappings: Iterable[Mapping]) -> bool:
    """Return whether the systems differ in their species, so that they need shared tables."""
    return len(set(map(hash_species, mappings))) > 1
