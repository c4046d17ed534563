"""Fixed multipoles as an `AmoebaMultipoleForce`."""

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from openmm import AmoebaMultipoleForce as Force
from openmm import app, unit

from cgplugin.chemistry.bonding import BOND_TOLERANCE
from cgplugin.electrostatics.fixed import THOLE_DAMPING, FixedMultipoles, fix_multipoles
from cgplugin.errors import InputError
from cgplugin.multipoles.conformers import MoleculeOrPrediction
from cgplugin.numerics.cells import compute_widths
from cgplugin.numerics.graphs import compute_bond_distances
from cgplugin.openmm.matching import FragmentMatch, check_topology, find_fragment_matches
from cgplugin.units import NANOMETER

_MAX_CUTOFF_NM = 0.9
_COVALENT_MAPS = (Force.Covalent12, Force.Covalent13, Force.Covalent14, Force.Covalent15)

type MultipoleSource = FixedMultipoles | MoleculeOrPrediction


def amoeba_force(
    molecules: MultipoleSource | list[MultipoleSource], topology: app.Topology | None = None
) -> Force:
    """Return a force with permanent multipoles up to quadrupoles, and no polarizability.

    Without a `topology`, the particles are the atoms of `molecules` in order. With one, each of its
    molecules is matched to one of `molecules` by its bonds. The force uses PME if the topology or
    an `Atoms` object is periodic.
    """
    sources = list(molecules) if isinstance(molecules, list | tuple) else [molecules]
    if not sources:
        raise InputError("expected at least one molecule, got an empty list")
    check_topology(topology)
    cells = [m.cell.array / NANOMETER for m in sources if isinstance(m, Atoms) and m.pbc.any()]
    if topology and (vectors := topology.getPeriodicBoxVectors()):
        cells = [np.array([row.value_in_unit(unit.nanometer) for row in vectors])]
    fixed = [
        m if isinstance(m, FixedMultipoles) else fix_multipoles(_remove_pbc(m)) for m in sources
    ]
    matches = _match_topology(fixed, topology) if topology else _match_in_order(fixed)

    force = Force()
    force.setPolarizationType(Force.Direct)
    if cells:
        force.setNonbondedMethod(Force.PME)
        force.setCutoffDistance(min(_MAX_CUTOFF_NM, 0.49 * compute_widths(cells[0]).min()))
    for _ in range(topology.getNumAtoms() if topology else sum(len(m.structure) for m in fixed)):
        force.addMultipole(0, [0] * 3, [0] * 9, Force.NoAxisType, -1, -1, -1, THOLE_DAMPING, 0, 0)
    for multipoles, molecule_matches in zip(fixed, matches, strict=True):
        _set_parameters(force, multipoles, molecule_matches)
    return force


def _remove_pbc(molecule: MoleculeOrPrediction) -> MoleculeOrPrediction:
    """Return periodic atoms as a non-periodic copy, after checking that no bond is wrapped."""
    if not (isinstance(molecule, Atoms) and molecule.pbc.any()):
        return molecule
    if not (molecule.pbc.all() and molecule.cell.rank == 3):
        raise InputError(
            f"PME needs a cell that is periodic in all three directions, got {molecule.cell.rank} "
            f"cell vectors and pbc={molecule.pbc.tolist()}"
        )
    from ase.neighborlist import neighbor_list  # slow to import

    radii = covalent_radii[molecule.numbers] + BOND_TOLERANCE / 2
    atoms, shifts = neighbor_list("iS", molecule, radii)
    for atom in atoms[shifts.any(axis=1)]:
        raise InputError(
            f"atom {atom + 1} is bonded across a face of the cell, where OpenMM's local frames are "
            "invalid; make the molecules whole"
        )
    isolated = molecule.copy()
    isolated.pbc = False
    return isolated


def _match_in_order(fixed: list[FixedMultipoles]) -> list[list[FragmentMatch]]:
    offsets = np.cumsum([0, *(len(multipoles.structure) for multipoles in fixed)])
    return [
        [
            FragmentMatch(fragment, atoms, atoms + offset)
            for fragment, atoms in enumerate(multipoles.structure.list_fragment_atoms())
        ]
        for multipoles, offset in zip(fixed, offsets, strict=False)
    ]


def _match_topology(
    fixed: list[FixedMultipoles], topology: app.Topology
) -> list[list[FragmentMatch]]:
    matches = find_fragment_matches([multipoles.structure for multipoles in fixed], topology)
    matched = {i for group in matches for match in group for i in match.particles.tolist()}
    for atom in topology.atoms():
        if atom.element and atom.index not in matched:
            raise InputError(
                f"atom {atom.index} ({atom.name} of {atom.residue.name}) belongs to none of the "
                "molecules; list each species once, as in [ligand, 'O']"
            )
    return matches


def _set_parameters(force: Force, fixed: FixedMultipoles, matches: list[FragmentMatch]) -> None:
    """Set the moments, local frames and covalent maps of the matched particles."""
    structure, frames = fixed.structure, fixed.frames
    charges, dipoles, quadrupoles = fixed.local_multipoles.in_convention("openmm")
    distances = compute_bond_distances(len(structure), structure.bonds, len(_COVALENT_MAPS))
    for match in matches:
        particles = match.build_index_map(structure)
        for atom, particle in zip(match.atoms.tolist(), match.particles.tolist(), strict=True):
            moments = charges[atom], dipoles[atom].tolist(), quadrupoles[atom].ravel().tolist()
            frame = int(frames.axis_types[atom]), *particles[frames.references[atom]].tolist()
            force.setMultipoleParameters(particle, *moments, *frame, THOLE_DAMPING, 0, 0)
            row = slice(distances.indptr[atom], distances.indptr[atom + 1])
            for bond_count, map_type in enumerate(_COVALENT_MAPS, 1):
                neighbors = particles[distances.indices[row][distances.data[row] == bond_count]]
                force.setCovalentMap(particle, map_type, sorted(neighbors.tolist()))
            force.setCovalentMap(particle, Force.PolarizationCovalent11, [particle])
