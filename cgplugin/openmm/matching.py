"""Match a molecule's atoms to the particles of a System. No function here modifies the System."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import openmm
from ase.data import atomic_masses
from openmm import app, unit
from rdkit import Chem

from cgplugin.chemistry.lewis import build_skeleton
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.molecule import sorted_bonds
from cgplugin.numerics.graphs import Bond, compute_bond_distances, find_components

_MASS_TOLERANCE = 0.6  # dalton
_MAX_HYDROGEN_MASS = 5.0  # dalton, after repartitioning
_TOPOLOGY_HINT = "pass `topology` to match it by its bonds, in any order"


class FragmentMatch(NamedTuple):
    """One occurrence in a System of a molecule's fragment."""

    fragment: int
    atoms: np.ndarray  # indices in the molecule
    particles: np.ndarray  # the corresponding indices in the System

    def build_index_map(self, structure: Structure) -> np.ndarray:
        """Return each atom's particle index. Unmatched atoms, and the index −1, map to −1."""
        index_map = np.full(len(structure) + 1, -1)
        index_map[self.atoms] = self.particles
        return index_map


def match_particles(
    system: openmm.System,
    structure: Structure,
    topology: app.Topology | None,
    atoms: Sequence[int] | None,
) -> list[FragmentMatch]:
    """Return the occurrences of `structure`'s fragments among the particle indices `atoms`.

    `atoms` defaults to all particles except virtual sites. With a `topology`, every copy is found
    by its bonds. Without one, `atoms` must be the structure's particles, in its order.
    """
    check_topology(topology)
    count = system.getNumParticles()
    indices = [i for i in range(count) if not system.isVirtualSite(i)] if atoms is None else atoms
    particles = np.array(list(indices))
    if len(np.intersect1d(particles, np.arange(count))) != len(particles) or not len(particles):
        raise InputError(
            f"`atoms` must be distinct particles from 0 to {count - 1}, got {particles}"
        )
    particles = particles.astype(int)
    if topology is None:
        if len(particles) != len(structure):
            raise InputError(
                f"the molecule has {len(structure)} atoms and "
                f"{'the System' if atoms is None else '`atoms`'} has {len(particles)}; "
                f"list its particles in `atoms`, or {_TOPOLOGY_HINT}"
            )
        fragments = enumerate(structure.list_fragment_atoms())
        matches = [FragmentMatch(n, members, particles[members]) for n, members in fragments]
    elif topology.getNumAtoms() != count:
        raise InputError(
            f"`topology` has {topology.getNumAtoms()} atoms and the System {count} particles; "
            "expected the topology that the System was created from"
        )
    else:
        (matches,) = find_fragment_matches([structure], topology, set(particles.tolist()))
    _check_masses(system, structure, matches)
    if topology is None:
        _check_bonds(system, structure, particles)
    return matches


def check_topology(topology: object) -> None:
    """Raise `InputError` unless `topology` is an OpenMM Topology or None."""
    if not isinstance(topology, app.Topology | None):
        raise InputError(
            f"`topology` must be an openmm.app.Topology, got {type(topology).__name__}"
        )


def find_fragment_matches(
    structures: Sequence[Structure], topology: app.Topology, candidates: set[int] | None = None
) -> list[list[FragmentMatch]]:
    """Return, per structure, the topology's molecules with the graph of one of its fragments.

    With `candidates`, only molecules that consist of those particle indices are considered.
    """
    numbers = np.array([a.element.atomic_number if a.element else 0 for a in topology.atoms()])
    bonds = np.array([(a.index, b.index) for a, b in topology.bonds()], int).reshape(-1, 2)
    occurrences: dict[tuple, list[np.ndarray]] = {}
    for graph, particles in _canonicalize_graphs(numbers, bonds[numbers[bonds].all(axis=1)].T):
        if candidates is None or candidates.issuperset(particles.tolist()):
            occurrences.setdefault(graph, []).append(particles)
    return [_match_structure(structure, occurrences) for structure in structures]


def _match_structure(
    structure: Structure, occurrences: dict[tuple, list[np.ndarray]]
) -> list[FragmentMatch]:
    """Fragments with the same graph are assigned to that graph's occurrences in turn."""
    templates: dict[tuple, list[tuple[int, np.ndarray]]] = {}
    graphs = _canonicalize_graphs(structure.numbers, structure.bonds)
    for fragment, (graph, atoms) in enumerate(graphs):
        if graph not in occurrences:
            raise InputError(
                "`topology` has no whole molecule with the atoms and bonds of "
                f"{structure.format_fragment_formula(fragment)}; check its hydrogens, and that it "
                "has its bonds (CONECT records, in a PDB file)"
            )
        templates.setdefault(graph, []).append((fragment, atoms))
    return [
        FragmentMatch(*template, particles)
        for graph in templates
        for template, particles in zip(cycle(templates[graph]), occurrences[graph])
    ]


def _canonicalize_graphs(
    numbers: np.ndarray, bonds: np.ndarray
) -> Iterator[tuple[tuple, np.ndarray]]:
    """Yield each molecule's elements and bonds in canonical order, and its atoms in that order."""
    molecules = find_components(len(numbers), bonds.T.tolist())
    location = {atom: (n, i) for n, atoms in enumerate(molecules) for i, atom in enumerate(atoms)}
    local_bonds: list[list[Bond]] = [[] for _ in molecules]
    for i, j in sorted_bonds(bonds.T.tolist()):
        local_bonds[location[i][0]].append((location[i][1], location[j][1]))
    cache: dict[tuple, tuple[tuple, np.ndarray]] = {}
    for atoms, pairs in zip(map(np.array, molecules), local_bonds, strict=True):
        if (key := (*numbers[atoms].tolist(), *pairs)) not in cache:
            pair_array = np.array(pairs, int).reshape(-1, 2)
            molecule = build_skeleton(numbers[atoms], pair_array.T)
            molecule.UpdatePropertyCache(strict=False)
            ranks = np.array(Chem.CanonicalRankAtoms(molecule), int)
            order = np.argsort(ranks)
            cache[key] = (*numbers[atoms[order]].tolist(), *sorted_bonds(ranks[pair_array])), order
        yield cache[key][0], atoms[cache[key][1]]


def _check_masses(
    system: openmm.System, structure: Structure, matches: list[FragmentMatch]
) -> None:
    """Compare masses with the elements', allowing for frozen atoms and hydrogen repartitioning."""
    is_hydrogen, expected = structure.numbers == 1, atomic_masses[structure.numbers]
    centers, neighbors = structure.bonds.ravel(), structure.bonds[::-1].ravel()
    for _, atoms, particles in matches:
        masses = expected.copy()
        masses[atoms] = [system.getParticleMass(i) / unit.dalton for i in particles.tolist()]
        excess = (masses - expected) * (masses > 0)
        transferred = np.bincount(centers, (excess * is_hydrogen)[neighbors], len(masses))
        error = np.minimum(np.abs(excess), np.abs(excess + transferred))
        is_valid = np.where(is_hydrogen, masses < _MAX_HYDROGEN_MASS, error < _MASS_TOLERANCE)
        for atom, particle in np.column_stack([atoms, particles])[~is_valid[atoms]]:
            raise InputError(
                f"the molecule does not match the System: its {structure.format_atom_label(atom)} "
                f"would be particle {particle}, of mass {masses[atom]:.2f}; pass the molecule in "
                f"the System's order, or {_TOPOLOGY_HINT}"
            )


def _check_bonds(system: openmm.System, structure: Structure, particles: np.ndarray) -> None:
    """Compare the bonds with the System's bond terms, constraints and exclusions, if it has any."""
    selected = set(particles.tolist())
    harmonic, custom, excluded = (
        {pair for pair in sorted_bonds(pairs) if selected.intersection(pair)}
        for pairs in _list_bonded_pairs(system)
    )
    bonds = set(sorted_bonds(particles[structure.bonds.T].tolist()))
    coordinates = compute_bond_distances(len(structure), structure.bonds, 2).tocoo().coords
    within_two_bonds = set(sorted_bonds(particles[np.column_stack(coordinates)].tolist()))
    # Rigid angles and Urey–Bradley terms appear as constraints or bonds between 1-3 pairs.
    mismatches = harmonic - within_two_bonds
    mismatches |= bonds - harmonic - custom - excluded if harmonic else set()
    mismatches |= within_two_bonds - excluded if excluded else set()
    for i, j in sorted(mismatches):
        raise InputError(
            f"the molecule does not match the System: the bonds between particles {i} and {j} "
            f"differ; pass the same molecule in the System's order, or {_TOPOLOGY_HINT}"
        )


def _list_bonded_pairs(system: openmm.System) -> tuple[list, list, list]:
    """Return the pairs in constraints or harmonic bonds, in custom bonds, and in exclusions."""
    harmonic, custom = (
        [
            f.getBondParameters(n)[:2]
            for f in get_forces(system, kind)
            for n in range(f.getNumBonds())
        ]
        for kind in (openmm.HarmonicBondForce, openmm.CustomBondForce)
    )
    constrained = [system.getConstraintParameters(n)[:2] for n in range(system.getNumConstraints())]
    excluded = [
        (i, j)
        for force in get_forces(system, openmm.NonbondedForce)
        for i, j, charge_product, _, epsilon in map(
            force.getExceptionParameters, range(force.getNumExceptions())
        )
        if not (charge_product or epsilon)
    ]
    return constrained + harmonic, custom, excluded


def get_forces(system: openmm.System, *force_classes: type) -> list:
    """Return the System's forces that are instances of any of `force_classes`."""
    return [force for force in system.getForces() if isinstance(force, force_classes)]


def get_particle_charge(force: openmm.NonbondedForce, particle: int) -> float:
    """Return the charge of `particle` in e."""
    return force.getParticleParameters(particle)[0] / unit.elementary_charge
