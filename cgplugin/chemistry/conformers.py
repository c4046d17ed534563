"""Generation of hydrogens and 3D coordinates for RDKit molecules that lack them."""

from typing import Any

import numpy as np
from ase.data import covalent_radii
from rdkit import Chem, rdBase
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers, rdMolTransforms

from cgplugin.errors import InputError

MAX_EMBEDDED_ATOMS = 300  # embedding takes minutes beyond this
_FRAGMENT_GAP = 3.5  # Å between the fragments of a salt
# Measured bond lengths in Å, by canonical SMILES, of molecules that both force fields get wrong.
_MEASURED_LENGTHS = {"[H][H]": 0.741, "[H]F": 0.917, "[H]Cl": 1.275, "FF": 1.412, "O=C=O": 1.16}
_MEASURED_LENGTHS |= {"S=C=S": 1.553, "O=S=O": 1.431, "O=S(=O)=O": 1.418, "O=[O+][O-]": 1.272}
_MEASURED_LENGTHS |= {"[N-]=[N+]=[N-]": 1.188, "O=N[O-]": 1.25}
_MULTIPLE_BOND = Chem.MolFromSmarts("*=,#*")
_HYPERVALENT_ATOM = Chem.MolFromSmarts("[D{5-},$([S,Cl](F)(F)F)]")


def embed(molecule: Chem.Mol, seed: int = 1) -> Chem.Mol:
    """Return a copy with hydrogens appended, and one ETKDG conformer relaxed with MMFF94."""
    molecule = Chem.AddHs(molecule)
    if molecule.GetNumAtoms() > MAX_EMBEDDED_ATOMS:
        raise InputError(
            f"the molecule has {molecule.GetNumAtoms()} atoms and no 3D coordinates; conformers "
            f"are generated for up to {MAX_EMBEDDED_ATOMS}, so use a 3D structure with hydrogens"
        )
    positions = np.zeros((molecule.GetNumAtoms(), 3))
    fragment_atoms: list[tuple[int, ...]] = []
    fragments = Chem.GetMolFrags(molecule, asMols=True, fragsMolAtomMapping=fragment_atoms)
    max_x = None
    for fragment, atoms in zip(fragments, fragment_atoms, strict=True):
        coordinates = _embed_fragment(fragment, seed)
        if max_x is not None:  # RDKit would put every fragment at the origin
            coordinates[:, 0] += max_x + _FRAGMENT_GAP - coordinates[:, 0].min()
        positions[list(atoms)], max_x = coordinates, coordinates[:, 0].max()
    return copy_with_conformer(molecule, positions)


def check_embeddable(molecule: Chem.Mol, remedy: str) -> None:
    """Raise `InputError`, ending in `remedy`, if RDKit cannot embed a hypervalent atom."""
    for atom in map(molecule.GetAtomWithIdx, molecule.GetSubstructMatch(_HYPERVALENT_ATOM)):
        raise InputError(
            f"RDKit generates no valid geometry at atom {atom.GetIdx() + 1} ({atom.GetSymbol()}), "
            f"which is hypervalent; {remedy}"
        )


def copy_with_conformer(molecule: Chem.Mol, positions: np.ndarray) -> Chem.Mol:
    """Return a copy whose only conformer has `positions` (N, 3) in Å."""
    copy, conformer = Chem.Mol(molecule), Chem.Conformer(len(positions))
    conformer.SetPositions(np.ascontiguousarray(positions, dtype=float))
    copy.RemoveAllConformers()
    copy.AddConformer(conformer)
    return copy


def add_hydrogens(molecule: Chem.Mol) -> Chem.Mol:
    """Return a copy with the implicit hydrogens added and relaxed, and all other atoms fixed."""
    complete = Chem.AddHs(molecule, addCoords=True)
    _minimize_energy(complete, fixed_count=molecule.GetNumAtoms())
    return complete


def _embed_fragment(fragment: Chem.Mol, seed: int) -> np.ndarray:
    settings = rdDistGeom.ETKDGv3()
    settings.randomSeed, settings.maxIterations = seed, 30
    for settings.useRandomCoords in (False, True):
        with rdBase.BlockLogs():
            if rdDistGeom.EmbedMolecule(fragment, settings) == 0:
                _minimize_energy(fragment)
                _apply_measured_lengths(fragment)
                return np.array(fragment.GetConformer().GetPositions())
    raise InputError("RDKit finds no conformer; check the stereochemistry, or use a 3D input")


def _minimize_energy(molecule: Chem.Mol, fixed_count: int = 0) -> None:
    """Minimize in place with MMFF94, or else UFF, keeping the first `fixed_count` atoms fixed."""
    conformer = molecule.GetConformer()
    for create_force_field in (_create_mmff, _create_uff):
        typed = Chem.Mol(molecule)  # typing for MMFF rewrites aromaticity
        with rdBase.BlockLogs():
            force_field = create_force_field(typed)
        if force_field:
            for atom in range(fixed_count):
                force_field.AddFixedPoint(atom)
            force_field.Minimize(maxIts=500)
            if fixed_count or not _has_stretched_multiple_bond(typed):
                conformer.SetPositions(typed.GetConformer().GetPositions())
                return


def _apply_measured_lengths(molecule: Chem.Mol) -> None:
    if molecule.GetNumAtoms() < 5 and (length := _MEASURED_LENGTHS.get(Chem.MolToSmiles(molecule))):
        for bond in molecule.GetBonds():
            ends = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
            rdMolTransforms.SetBondLength(molecule.GetConformer(), *ends, length)


def _create_mmff(molecule: Chem.Mol) -> Any:
    types = rdForceFieldHelpers.MMFFGetMoleculeProperties(molecule)
    return types and rdForceFieldHelpers.MMFFGetMoleculeForceField(molecule, types)


def _create_uff(molecule: Chem.Mol) -> Any:
    has_parameters = rdForceFieldHelpers.UFFHasAllMoleculeParams(molecule)
    return has_parameters and rdForceFieldHelpers.UFFGetMoleculeForceField(molecule)


def _has_stretched_multiple_bond(molecule: Chem.Mol) -> bool:
    """Detect a multiple bond that MMFF94 lacks and treats as single, as in CO2 and N2."""
    positions = molecule.GetConformer().GetPositions()
    for pair in molecule.GetSubstructMatches(_MULTIPLE_BOND):
        radius_sum = sum(
            covalent_radii[molecule.GetAtomWithIdx(atom).GetAtomicNum()] for atom in pair
        )
        if np.linalg.norm(positions[pair[0]] - positions[pair[1]]) > 0.96 * radius_sum:
            return True
    return False
