"""Small molecules with bond orders: from a record, from a PDB file, or as a ligand."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import AllChem

from cgplugin.chemistry import conformers
from cgplugin.chemistry.bonding import infer_bonds
from cgplugin.chemistry.inputs import MoleculeLike, parse_smiles, to_structure
from cgplugin.chemistry.lewis import build_lewis_structure, build_skeleton
from cgplugin.chemistry.structure import Structure, assemble_structure, format_hill_formula
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.preparation.residues import Atom, Residue, create_topology, format_pdb

_RESIDUE_NAME = "UNL"  # the PDB's name for an unknown ligand
_MAX_NAME_LENGTH = 4


def prepare_small_molecule(
    molecule: MoleculeLike, name: str, path: Path | None
) -> tuple[Structure, str]:
    """Return `molecule` with hydrogens and coordinates, one residue per fragment, and as a PDB."""
    structure = to_structure(molecule)
    order = np.argsort(structure.fragments, kind="stable")
    positions = structure.positions[order].round(3)
    lewis = Chem.RenumberAtoms(build_lewis_structure(structure), order.tolist())
    lewis = conformers.copy_with_conformer(lewis, positions)
    names = structure.get_unique_atom_names()
    if max(map(len, names)) > _MAX_NAME_LENGTH:
        names = replace(structure, atom_names=()).get_unique_atom_names()
    names, fragments = [names[index] for index in order], structure.fragments[order].tolist()
    residues = [Residue(_RESIDUE_NAME, "A", index + 1) for index in range(fragments[-1] + 1)]
    numbers, charges = structure.numbers[order], [a.GetFormalCharge() for a in lewis.GetAtoms()]
    for index, fragment in enumerate(fragments):
        atom = Atom(int(numbers[index]), positions[index], charges[index])
        residues[fragment].atoms[names[index]] = atom
    bonds = sorted_bonds((b.GetBeginAtomIdx(), b.GetEndAtomIdx()) for b in lewis.GetBonds())
    for first, second in bonds:
        residues[fragments[first]].bonds.append((names[first], names[second]))
    topology = Molecule(
        tuple(numbers.tolist()),
        tuple(names),
        tuple(fragments),
        (_RESIDUE_NAME,) * len(names),
        bonds,
        chain_ids=("A",) * len(names),
        residue_numbers=tuple(fragment + 1 for fragment in fragments),
        formal_charges=tuple(charges) if any(charges) else (),
    )
    prepared = Structure.from_molecule(
        topology,
        positions,
        path or Path(),
        topology=create_topology([residues])[0],
        lewis=lewis,
        notes=tuple(note[0].upper() + note[1:] for note in structure.notes),
    )
    return replace(prepared, name=name, source=path and path.absolute()), format_pdb([residues])


def perceive_bond_orders(structure: Structure) -> Structure:
    """Return a PDB file's `structure` with an RDKit molecule, if its formal charges allow one."""
    with suppress(InputError):
        charges = np.array(structure.molecule.formal_charges)
        assembled = assemble_structure(
            structure.name, structure.numbers, structure.positions, None, charges, structure.bonds
        )
        return replace(structure, lewis=build_lewis_structure(assembled))
    return structure


def infer_residue_bonds(residue: Residue) -> np.ndarray:
    """Return the bonds (B, 2) within `residue`, from its coordinates."""
    return infer_bonds(residue.numbers, np.zeros(len(residue.atoms), int), residue.positions, None)


def protonate_ligand(residue: Residue, smiles: str) -> None:
    """Give `residue` the hydrogens and formal charges of `smiles`, in place."""
    template = Chem.RemoveAllHs(parse_smiles(smiles))
    residue.atoms = {name: atom for name, atom in residue.atoms.items() if atom.number > 1}
    bonds = infer_residue_bonds(residue)
    skeleton = build_skeleton(residue.numbers, bonds.T).GetMol()
    for atom in skeleton.GetAtoms():
        atom.SetNoImplicit(False)
    molecule = None
    if (template.GetNumAtoms(), template.GetNumBonds()) == (len(residue.atoms), len(bonds)):
        with rdBase.BlockLogs(), suppress(ValueError):
            molecule = AllChem.AssignBondOrdersFromTemplate(template, skeleton)
    if molecule is None or not molecule.HasSubstructMatch(template):
        raise InputError(
            f"the SMILES {smiles!r} in `keep` does not match {residue}; expected its heavy atoms, "
            f"{format_hill_formula(residue.numbers)}, and their {len(bonds)} bonds"
        )
    molecule = conformers.add_hydrogens(conformers.copy_with_conformer(molecule, residue.positions))
    names, positions = list(residue.atoms), molecule.GetConformer().GetPositions()
    residue.atoms = {}
    for index, atom in enumerate(molecule.GetAtoms()):
        name = names[index] if index < len(names) else "H1"
        residue.add_atom(name, Atom(atom.GetAtomicNum(), positions[index], atom.GetFormalCharge()))
