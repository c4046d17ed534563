"""Conversion of CHARMM's terminal patches to the cap residues that Amber's templates describe."""

from collections.abc import Iterator
from dataclasses import replace

from openmm import app

from cgplugin.chemistry.structure import Structure
from cgplugin.numerics.graphs import build_adjacency_lists


class _IndexOrderedTopology(app.Topology):
    """A topology with interleaved residues, as psfgen puts a cap amid its amino acid's atoms."""

    def atoms(self) -> Iterator[app.Atom]:
        return iter(sorted(super().atoms(), key=lambda atom: atom.index))


def separate_cap_residues(structure: Structure) -> Structure:
    """Return `structure` with an OpenMM topology in which ACE, CT2 and CT3 patches are residues."""
    molecule, names = structure.molecule, structure.molecule.names
    if not {"CAY", "NT"} & set(names):
        return structure
    neighbors = build_adjacency_lists(len(molecule), molecule.bonds)
    caps: dict[int, str] = {}
    for atom, name in enumerate(names):
        bonded = {names[other]: other for other in neighbors[atom]}
        if name == "CY" and set(bonded) == {"CAY", "OY", "N"}:
            heavy_atoms, cap = [atom, bonded["CAY"], bonded["OY"]], "ACE"
        elif name == "NT" and "C" in bonded:
            heavy_atoms, cap = (
                ([atom, bonded["CAT"]], "NME") if "CAT" in bonded else ([atom], "NH2")
            )
        else:
            continue
        hydrogens = [h for i in heavy_atoms for h in neighbors[i] if molecule.numbers[h] == 1]
        caps |= dict.fromkeys(heavy_atoms + hydrogens, cap)
    topology = _IndexOrderedTopology()
    atoms: dict[int, app.Atom] = {}
    for source_chain in structure.topology.chains():
        chain = topology.addChain(source_chain.id)
        for source in source_chain.residues():
            for cap_name in ("ACE", None, "NME", "NH2"):
                if members := [a for a in source.atoms() if caps.get(a.index) == cap_name]:
                    residue = topology.addResidue(
                        cap_name or source.name, chain, source.id, source.insertionCode
                    )
                    atoms |= {
                        a.index: topology.addAtom(a.name, a.element, residue, a.id) for a in members
                    }
    for index, copy in atoms.items():
        copy.index = index
    for first, second in structure.topology.bonds():
        topology.addBond(atoms[first.index], atoms[second.index])
    return replace(structure, topology=topology)
