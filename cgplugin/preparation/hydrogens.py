"""Addition of hydrogens: OpenMM's Modeller chooses them, and ideal geometry places them."""

import random
from typing import Any

import numpy as np
import openmm
from openmm import app, unit
from scipy.spatial.distance import cdist

from cgplugin.preparation.placement import (
    Environment,
    extend_by_dihedral,
    extend_opposite,
    normalize,
)
from cgplugin.preparation.residues import Atom, Chain, Link, Residue, create_topology

_BOND_LENGTHS = {6: 1.09, 7: 1.01, 8: 0.96, 16: 1.34}  # Å, by the parent's atomic number
_TETRAHEDRAL_ANGLE = 109.5
_MIN_HYDROGEN_CLEARANCE = 2.2  # Å
_WATER_OFFSETS = {"H1": np.array([0.757, 0.586, 0]), "H2": np.array([-0.757, 0.586, 0])}  # Å


class _EmptyForceField:
    """Skips Modeller's minimization, whose result depends on random numbers and on threads."""

    def createSystem(self, topology: app.Topology, **options: Any) -> openmm.System:
        """Return a System with the atoms of `topology` and no forces."""
        system = openmm.System()
        for _ in topology.atoms():
            system.addParticle(1.0)
        return system


def add_polymer_hydrogens(chains: list[Chain], links: list[Link], ph: float) -> None:
    """Add hydrogens in place to standard residues that have none, by `ph` or their variants."""
    residues = [residue for chain in chains for residue in chain]
    topology, positions = create_topology(chains, links)
    modeller = app.Modeller(
        topology, [openmm.Vec3(*row) for row in positions / 10] * unit.nanometer
    )
    random_state = random.getstate()
    try:
        variants = [residue.variant for residue in residues]
        platform = openmm.Platform.getPlatformByName("Reference")
        modeller.addHydrogens(_EmptyForceField(), ph, variants, platform)
    finally:
        random.setstate(random_state)
    neighbors: dict[Any, list[Any]] = {atom: [] for atom in modeller.topology.atoms()}
    for first, second in modeller.topology.bonds():
        neighbors[first].append(second)
        neighbors[second].append(first)

    def list_heavy_neighbors(atom: Any) -> list[Any]:
        return [other for other in neighbors[atom] if other.element.atomic_number > 1]

    def get_position(atom: Any) -> np.ndarray:
        return residues[atom.residue.index][atom.name]

    rotors = []  # the hydrogens of OH and SH, with their alternative positions
    for residue, protonated in zip(residues, modeller.topology.residues(), strict=True):
        for parent in (atom for atom in protonated.atoms() if atom.element.atomic_number > 1):
            heavy = list_heavy_neighbors(parent)
            names = [atom.name for atom in neighbors[parent] if atom not in heavy]
            if parent.name == "N" and any(atom.residue != protonated for atom in heavy):
                names = names[: 3 - len(heavy)]  # Modeller takes a cyclic chain to have a terminus
            if not names:
                continue
            center, points = get_position(parent), [get_position(atom) for atom in heavy]
            length = _BOND_LENGTHS[parent.element.atomic_number]
            if len(heavy) == 1:
                others = [atom for atom in list_heavy_neighbors(heavy[0]) if atom != parent]
                first = get_position(min(others, key=lambda atom: atom.element.atomic_number))
                is_planar = len(names) == 2 and len(neighbors[heavy[0]]) == 3
                angle = 120 if is_planar else _TETRAHEDRAL_ANGLE
                dihedrals: tuple[int, ...] = (0, 180) if is_planar else (180, 60, -60)
                if len(names) == 1 and len(neighbors[heavy[0]]) == 3:  # a phenol or an acid
                    dihedrals = (180, 0) if residue.name == "TYR" else (180,)
                new_positions = [
                    extend_by_dihedral(first, points[0], center, length, angle, dihedral)
                    for dihedral in dihedrals
                ]
                if len(names) == 1:
                    rotors.append((residue, names[0], np.array(new_positions)))
            elif len(names) == 1:
                new_positions = [extend_opposite(center, points, length)]
            else:
                new_positions = _compute_geminal_positions(center, points, length)
            residue.atoms |= {
                name: Atom(1, x) for name, x in zip(names, new_positions, strict=False)
            }
    environment = Environment(residues)
    for residue, name, candidates in rotors:
        obstacles = environment.get_positions(residue, excluded_numbers=(7, 8))  # the acceptors
        clearances = cdist(candidates, obstacles).min(axis=1, initial=_MIN_HYDROGEN_CLEARANCE)
        residue.atoms[name] = Atom(1, candidates[clearances.round(3).argmax()])


def add_water_hydrogens(water: Residue) -> None:
    """Replace the hydrogens of `water` in place with two in a fixed orientation."""
    oxygen = water.positions[water.numbers.argmax()]
    water.atoms = {"O": Atom(8, oxygen)}
    water.atoms |= {name: Atom(1, oxygen + offset) for name, offset in _WATER_OFFSETS.items()}


def _compute_geminal_positions(
    center: np.ndarray, neighbors: list[np.ndarray], length: float
) -> list[np.ndarray]:
    half_angle = np.radians(_TETRAHEDRAL_ANGLE / 2)
    midpoint = extend_opposite(center, neighbors, length * np.cos(half_angle))
    normal = normalize(np.cross(neighbors[0] - center, neighbors[1] - center))
    return [midpoint + sign * length * np.sin(half_angle) * normal for sign in (1, -1)]
