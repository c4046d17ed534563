"""Placement of missing heavy atoms, from the geometry of PDBFixer's residue templates.

`PDBFixer.addMissingAtoms` runs stochastic dynamics, in a time that is quadratic in the size. Here
each atom is copied from its template in the frame of three bonded atoms, which preserves the
template's stereochemistry, and a beam search over the rotatable bonds avoids steric clashes.
"""

import io
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import numpy as np
from openmm import unit
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from cgplugin.numerics.graphs import find_components
from cgplugin.preparation.residues import Atom, Residue

# Bond lengths in Å and bond angles in degrees, of Engh and Huber (1991).
PEPTIDE_LENGTH, N_CA_LENGTH, CA_C_LENGTH, CARBONYL_LENGTH = 1.329, 1.458, 1.525, 1.231
C_N_CA_ANGLE, CA_C_N_ANGLE = 121.7, 116.2
_ONE_ATOM_PDB = "ATOM      1  O   HOH A   1       0.000   0.000   0.000  1.00  0.00           O\n"
_ROTATIONS = np.radians(np.arange(0, 360, 20))  # relative to the template's dihedral
_ROTATION_COSTS = 0.1 * (1 - np.cos(3 * _ROTATIONS)) + 0.01 * (1 - np.cos(_ROTATIONS))  # Å²
_BEAM_WIDTH = 60
_CLASH_DISTANCE = 3.3  # Å
_NEIGHBOR_RADIUS = 16.0  # Å between the first atoms of two residues whose side chains may touch
# By the Greek letter of a side-chain atom, the residue's fixed atoms that are 4 or more bonds away.
_DISTANT_ATOMS: dict[str, tuple[str, ...]] = {"D": ("N", "C", "O"), "E": ("N", "C", "O", "CA")}
_DISTANT_ATOMS |= dict.fromkeys("ZH", ("N", "C", "O", "CA", "CB"))
_CAP_PHI_ANGLES = (-75, -120, -160, -50, 60)  # degrees, in order of preference


class _Step(NamedTuple):
    """An atom, its parent, a neighbor of the parent, and a third atom that completes the frame."""

    names: tuple[str, str, str, str]
    is_rotatable: bool  # about the bond between the parent and that neighbor


class Template(NamedTuple):
    """A residue's heavy atoms, and the steps that build them from its backbone."""

    atoms: dict[str, Atom]
    steps: list[_Step]


class Environment:
    """A spatial index of residues, whose queries also find the atoms that are added later."""

    def __init__(self, residues: list[Residue]) -> None:
        self._residues = residues
        self._tree = KDTree([residue.positions[0] for residue in residues])

    def get_positions(self, center: Residue, excluded_numbers: Collection[int] = ()) -> np.ndarray:
        """Return the positions (N, 3) of the atoms of the other residues near `center`."""
        indices = self._tree.query_ball_point(center.positions[0], _NEIGHBOR_RADIUS)
        residues = (self._residues[index] for index in sorted(indices))
        atoms = (atom for r in residues if r is not center for atom in r.atoms.values())
        return np.reshape([a.position for a in atoms if a.number not in excluded_numbers], (-1, 3))


@cache
def load_templates() -> dict[str, Template]:
    """Return the templates of the standard amino acids and nucleotides, and of ACE and NME."""
    from pdbfixer import PDBFixer

    templates = {}
    for name, template in PDBFixer(pdbfile=io.StringIO(_ONE_ATOM_PDB)).templates.items():
        positions = np.array(template.positions.value_in_unit(unit.angstrom))
        atoms = {
            atom.name: Atom(atom.element.atomic_number, positions[atom.index])
            for atom in template.topology.atoms()
        }
        bonds = [(first.index, second.index) for first, second in template.topology.bonds()]
        templates[name] = Template(atoms, _plan_steps(name, list(atoms), bonds))
    return templates


def extend_by_dihedral(
    first: np.ndarray,
    second: np.ndarray,
    parent: np.ndarray,
    length: float,
    angle: float,
    dihedral: float,
) -> np.ndarray:
    """Return the position at `length` from `parent`, with this angle and dihedral in degrees."""
    theta, phi = np.radians([angle, dihedral])
    direction = [-np.cos(theta), np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi)]
    return parent + length * (direction @ _compute_frames(parent, second, first))


def extend_opposite(parent: np.ndarray, neighbors: list[np.ndarray], length: float) -> np.ndarray:
    """Return the position at `length` from `parent` that is opposite its bonded `neighbors`."""
    return parent + length * normalize(normalize(parent - np.array(neighbors)).sum(axis=0))


def normalize(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` (..., 3) scaled to unit length."""
    return vectors / np.sqrt(np.vecdot(vectors, vectors))[..., None]


def add_template_atoms(residue: Residue, environment: Environment, omitted: set[str]) -> int:
    """Add the heavy atoms that `residue` lacks, except `omitted`, and return their number.

    An atom beyond a missing one is rebuilt too, since the two could not otherwise be bonded.
    """
    template = load_templates()[residue.name]
    missing = template.atoms.keys() - residue.atoms.keys() - omitted
    if not missing:
        return 0
    rebuilt = set(missing)
    for step in template.steps:
        if step.names[1] in rebuilt:
            rebuilt.add(step.names[0])
    obstacles = environment.get_positions(residue)
    beam = {
        name: atom.position[None] for name, atom in residue.atoms.items() if name not in rebuilt
    }
    costs = np.zeros(1)
    for (name, *frame_names), is_rotatable in template.steps:
        if name not in rebuilt:
            continue
        # A sibling that the input has, or that was just placed, fixes the dihedral.
        siblings = [s.names[0] for s in template.steps if s.names[1] == frame_names[0]]
        if fixed := [other for other in siblings if other != name and other in beam]:
            frame_names[2], is_rotatable = fixed[0], False
        origin, *others = (template.atoms[other].position for other in frame_names)
        x, y, z = _compute_frames(origin, *others) @ (template.atoms[name].position - origin)
        angles = np.arctan2(z, y) + (_ROTATIONS if is_rotatable else np.zeros(1))
        radius = np.hypot(y, z)
        local = np.stack([0 * angles + x, radius * np.cos(angles), radius * np.sin(angles)], -1)
        points = [beam[other] for other in frame_names]
        candidates = (points[0][:, None] + local @ _compute_frames(*points)).reshape(-1, 3)
        distant_names = _DISTANT_ATOMS.get(name[1:2], ())
        atoms = np.vstack([obstacles, *(beam[n][0] for n in distant_names if n in beam)])
        costs = (costs[:, None] + _ROTATION_COSTS[: len(angles)]).ravel()
        costs += _compute_clash_costs(candidates, atoms)
        best = np.argsort(costs.round(6), kind="stable")[:_BEAM_WIDTH]
        beam = {other: positions[best // len(angles)] for other, positions in beam.items()}
        beam[name], costs = candidates[best], costs[best]
    residue.atoms |= {n: Atom(template.atoms[n].number, beam[n][0]) for n in sorted(rebuilt)}
    order = dict.fromkeys(["N", "CA", "C", "O", *template.atoms, *residue.atoms])
    residue.atoms = {name: residue.atoms[name] for name in order if name in residue.atoms}
    return len(missing)


def close_proline_ring(residue: Residue, previous_carbon: np.ndarray) -> int:
    """Add CG and CD in place, with CD in the plane of the peptide bond, and return their number.

    The template's ring would clash with the previous residue if φ is unusual.
    """
    delta = extend_opposite(residue["N"], [residue["CA"], previous_carbon], N_CA_LENGTH)
    axis, midpoint = delta - residue["CB"], (delta + residue["CB"]) / 2
    outward = np.cross(axis, np.cross(midpoint - (residue["N"] + residue["CA"]) / 2, axis))
    height = np.sqrt(max(CA_C_LENGTH**2 - axis @ axis / 4, 0.25))
    residue.atoms |= {"CG": Atom(6, midpoint + height * normalize(outward)), "CD": Atom(6, delta)}
    return 2


def create_acetyl_cap(residue: Residue, environment: Environment) -> Residue:
    """Return an ACE residue with a trans peptide bond to the nitrogen of `residue`."""
    nitrogen, alpha = residue["N"], residue["CA"]
    if residue.name == "PRO":
        carbons = [extend_opposite(nitrogen, [alpha, residue["CD"]], PEPTIDE_LENGTH)]
    else:
        carbons = [
            extend_by_dihedral(residue["C"], alpha, nitrogen, PEPTIDE_LENGTH, C_N_CA_ANGLE, phi)
            for phi in _CAP_PHI_ANGLES
        ]
    caps, obstacles = [], environment.get_positions(residue)
    for carbon in carbons:
        methyl = extend_by_dihedral(alpha, nitrogen, carbon, CA_C_LENGTH, CA_C_N_ANGLE, 180)
        oxygen = extend_opposite(carbon, [nitrogen, methyl], CARBONYL_LENGTH)
        atoms = {"CH3": Atom(6, methyl), "C": Atom(6, carbon), "O": Atom(8, oxygen)}
        caps.append(Residue("ACE", residue.chain_id, residue.number - 1, atoms=atoms))
    return min(caps, key=lambda cap: _compute_clash_costs(cap.positions, obstacles).sum().round(1))


def create_methylamide_cap(residue: Residue) -> Residue:
    """Return an NME residue with a trans peptide bond to the carbonyl group of `residue`."""
    alpha, carbon = residue["CA"], residue["C"]
    nitrogen = extend_opposite(carbon, [alpha, residue["O"]], PEPTIDE_LENGTH)
    methyl = extend_by_dihedral(alpha, carbon, nitrogen, N_CA_LENGTH, C_N_CA_ANGLE, 180)
    atoms = {"N": Atom(7, nitrogen), "C": Atom(6, methyl)}
    return Residue("NME", residue.chain_id, residue.number + 1, atoms=atoms)


def _compute_frames(origin: np.ndarray, on_axis: np.ndarray, in_plane: np.ndarray) -> np.ndarray:
    """Return right-handed axes as rows (..., 3, 3), with x from `on_axis` to `origin`."""
    x = normalize(origin - on_axis)
    y = in_plane - origin
    y = normalize(y - np.vecdot(y, x)[..., None] * x)
    return np.stack([x, y, np.cross(x, y)], -2)


def _compute_clash_costs(positions: np.ndarray, obstacles: np.ndarray) -> np.ndarray:
    """Return, per position, the sum of squared overlaps with `obstacles`, in Å²."""
    return (np.maximum(_CLASH_DISTANCE - cdist(positions, obstacles), 0) ** 2).sum(axis=1)


def _plan_steps(residue_name: str, names: list[str], bonds: list[tuple[int, int]]) -> list[_Step]:
    """Order the atoms breadth-first from the backbone's N, CA and C, or from a sugar's C1'."""
    core: list[str] = [name for name in ("CA", "N", "C", "C1'", "O4'", "C2'") if name in names]
    if len(core) < 3:  # a cap
        return []
    neighbors: dict[str, list[str]] = {name: [] for name in names}
    rigid_bonds = {("NE", "CZ")} if residue_name == "ARG" else set()
    for bond in bonds:
        first, second = (names[index] for index in bond)
        neighbors[first].append(second)
        neighbors[second].append(first)
        if len(find_components(len(names), set(bonds) - {bond})) == 1:  # in a ring
            rigid_bonds |= {(first, second), (second, first)}
    parents, steps = {core[0]: core[1], core[1]: core[0], core[2]: core[0]}, []
    for parent in core:  # the list grows as atoms are reached
        for name in (name for name in neighbors[parent] if name not in parents):
            on_axis = parents[parent]
            others = [other for other in neighbors[on_axis] if other != parent and other in parents]
            others.sort(key=lambda other: (on_axis, other) not in rigid_bonds)
            is_first = parent == core[0]
            frame = (parent, on_axis, core[2] if is_first else others[0])
            is_rotatable = not is_first and (on_axis, parent) not in rigid_bonds
            steps.append(_Step((name, *frame), is_rotatable))
            parents[name] = parent
            core.append(name)
    return steps
