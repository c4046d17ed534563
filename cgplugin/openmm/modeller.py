"""Convert a molecule to an OpenMM topology with positions."""

import openmm
from openmm import app, unit

from cgplugin.chemistry.inputs import MoleculeLike, to_structure
from cgplugin.units import NANOMETER


def create_modeller(molecule: MoleculeLike) -> app.Modeller:
    """Return a Modeller with one residue LIG per fragment, whose atoms keep their order."""
    structure, topology = to_structure(molecule), app.Topology()
    names, atoms = structure.get_unique_atom_names(), {}
    for members in structure.list_fragment_atoms():
        residue = topology.addResidue("LIG", topology.addChain())
        for atom in members.tolist():
            element = app.Element.getByAtomicNumber(structure.numbers[atom])
            atoms[atom] = topology.addAtom(names[atom], element, residue)
    for i, j in structure.bonds.T.tolist():
        topology.addBond(atoms[i], atoms[j])
    positions = (structure.positions[list(atoms)] / NANOMETER).tolist()
    return app.Modeller(topology, [openmm.Vec3(*row) for row in positions] * unit.nanometer)
