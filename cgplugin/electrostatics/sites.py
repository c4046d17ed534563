"""Virtual sites that carry off-center charges, for σ-holes and lone pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.frames import AxisType, LocalFrames
from cgplugin.numerics.graphs import build_adjacency_lists

# Offsets in Å, outward from the atom's bonds and lateral. They were chosen on the potentials of the
# training molecules, and lie well within the atom, whose Lennard-Jones term must shield them.
_AXIAL_OFFSETS = {(17, 1): 1.3, (7, 1): 0.5, (7, 2): 0.5}  # by atomic number and bond count
_IN_PLANE_OFFSETS = {8: (-0.2, 0.6), 16: (-0.2, 0.6)}  # two sites, as on a carbonyl group
_OUT_OF_PLANE_OFFSETS = {8: (-0.2, 0.5), 16: (0.3, 0.9)}  # two sites, as on an ether
_AMINE_OFFSET = 1.0  # times the pyramid's height, so that the site is smooth through an inversion


@dataclass(frozen=True)
class VirtualSite:
    """The parameters of OpenMM's `LocalCoordinatesSite`. The first of `atoms` is the parent."""

    atoms: tuple[int, ...]
    origin_weights: tuple[float, ...]
    x_weights: tuple[float, ...]
    y_weights: tuple[float, ...]
    offset: tuple[float, float, float]  # Å

    def compute_position(self, positions: np.ndarray) -> np.ndarray:
        """Return the site's position (3,) from the atoms' `positions` (N, 3), in Å."""
        weights = np.array([self.origin_weights, self.x_weights, self.y_weights])
        origin, x, y = weights @ positions[list(self.atoms)]
        z = np.cross(x, y)
        axes = np.array([x, np.cross(z, x), z])
        return origin + np.array(self.offset) / np.linalg.norm(axes, axis=1).clip(1e-12) @ axes


def choose_sites(
    structure: Structure, classes: np.ndarray, conformers: Sequence[np.ndarray]
) -> tuple[VirtualSite, ...]:
    """Return the sites of N, O, S and Cl, sorted by parent. Atoms of a class get the same sites.

    An atom with two or three bonds gets sites only if it is bent or pyramidal in all `conformers`.
    """
    neighbors = build_adjacency_lists(len(structure), structure.bonds.T.tolist())
    sites: list[VirtualSite] = []
    for atom_class in np.unique(classes[np.isin(structure.numbers, (7, 8, 16, 17))]):
        atoms = np.flatnonzero(classes == atom_class)
        if (bond_count := len(neighbors[atoms[0]])) in (2, 3):
            axis_type = AxisType.BISECTOR if bond_count == 2 else AxisType.THREE_FOLD
            references = np.array([[*neighbors[atom], -1][:3] for atom in atoms])
            frames = LocalFrames(atoms, np.full(len(atoms), axis_type), references)
            if not all(map(frames.are_well_defined, conformers)):
                continue
        for atom in atoms.tolist():
            sites += _create_sites(atom, int(structure.numbers[atom]), neighbors)
    return tuple(sorted(sites, key=lambda site: site.atoms[0]))


def _create_sites(atom: int, element: int, neighbors: list[list[int]]) -> Iterator[VirtualSite]:
    bond_count, atoms = len(neighbors[atom]), (atom, *neighbors[atom])
    if not bond_count:
        return
    origin, outward = (1.0,) + (0.0,) * bond_count, (1.0,) + (-1 / bond_count,) * bond_count
    zeros = (0.0,) * len(atoms)
    if distance := _AXIAL_OFFSETS.get((element, bond_count)):
        yield VirtualSite(atoms, origin, outward, zeros, (distance, 0.0, 0.0))
    elif (element, bond_count) == (7, 3):
        origin = (1 + _AMINE_OFFSET,) + (-_AMINE_OFFSET / 3,) * 3
        yield VirtualSite(atoms, origin, zeros, zeros, (0.0, 0.0, 0.0))
    elif element in _OUT_OF_PLANE_OFFSETS and bond_count == 2:
        x, z = _OUT_OF_PLANE_OFFSETS[element]
        for sign in (1, -1):
            yield VirtualSite(atoms, origin, outward, (0.0, 1.0, -1.0), (x, 0.0, sign * z))
    elif element in _IN_PLANE_OFFSETS and bond_count == 1 and len(neighbors[atoms[1]]) == 3:
        x, y = _IN_PLANE_OFFSETS[element]
        atoms = (*atoms, *(other for other in neighbors[atoms[1]] if other != atom))
        weights = (*origin, 0.0, 0.0), (*outward, 0.0, 0.0), (0.0, 0.0, 1.0, -1.0)
        for sign in (1, -1):
            yield VirtualSite(atoms, *weights, (x, sign * y, 0.0))
