"""Conversion of a SMILES, an RDKit molecule or ASE Atoms to a validated structure."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from rdkit import Chem, rdBase

from cgplugin.chemistry import conformers, ions, stereo, valence
from cgplugin.chemistry.structure import Structure, assemble_structure, parse_total_charge
from cgplugin.errors import InputError

type MoleculeLike = str | Chem.Mol | Atoms | Structure

ASSUMED_CHARGE_NOTE = "assumed a total charge of 0"
PERCEIVED_CHARGE_NOTE = "derived the charge from the bonds"
PERIODIC_HINT = (
    "only fixed multipoles support periodic images, through PME in cgplugin.openmm.amoeba_force"
)
_ANY_BOND = Chem.MolFromSmarts("*~*")
_MAX_RELATIVE_BOND_LENGTH = 1.5  # of the sum of covalent radii; F2 has 1.24
_TRIPLET_FORMULAS = ("O2", "OS", "S2")


def to_structure(
    molecule: MoleculeLike, charge: int | None = None, elements: Collection[int] = range(1, 119)
) -> Structure:
    """Return a closed-shell structure with hydrogens, 3D coordinates and fragment charges.

    `charge` is the total charge, and must agree with any that the input specifies. Raise
    `InputError` for an atomic number outside `elements`.
    """
    if isinstance(molecule, str):
        molecule = parse_smiles(molecule)
    if isinstance(molecule, Structure):
        if not len(molecule.fragments):
            raise InputError("the structure has no fragment charges; pass its atoms() instead")
        check_elements(molecule.numbers, elements)
        structure = molecule
    elif isinstance(molecule, Atoms):
        structure = _convert_atoms(molecule, charge, elements)
    elif isinstance(molecule, Chem.Mol):
        structure = _convert_rdkit(molecule, elements)
    else:
        raise InputError(
            f"molecule must be a SMILES, RDKit Mol or ase.Atoms, got {type(molecule).__name__}"
        )
    if charge is not None and parse_total_charge(charge) != structure.charge:
        raise InputError(
            f"the total charge is given as {charge}, but the input has {structure.charge}; "
            "correct or remove one of them"
        )
    for fragment in np.flatnonzero(np.bincount(structure.fragments) == 2).tolist():
        formula = structure.format_fragment_formula(fragment)
        if formula in _TRIPLET_FORMULAS and not structure.fragment_charges[fragment]:
            raise InputError(f"{formula} is a triplet; radicals are unsupported")
    return structure


def parse_smiles(text: str) -> Chem.Mol:
    """Parse a SMILES, optionally followed by a name. Explicit hydrogens keep their indices."""
    settings = Chem.SmilesParserParams()
    settings.removeHs = settings.sanitize = False
    text = " ".join(text.split())
    with rdBase.BlockLogs():  # RDKit would silently drop a non-ASCII character at either end
        molecule = text.split(" ")[0].isascii() and Chem.MolFromSmiles(text, settings)
    if not (text and molecule):
        raise InputError(f"{text!r} is not a SMILES")
    if not molecule.HasProp("_Name"):
        molecule.SetProp("_Name", text)
    Chem.AssignStereochemistry(sanitize_molecule(molecule), cleanIt=True)
    return molecule


def sanitize_molecule(molecule: Chem.Mol) -> Chem.Mol:
    """Sanitize `molecule` in place and return it. Raise `InputError` with RDKit's diagnosis."""
    try:
        with rdBase.BlockLogs():
            Chem.SanitizeMol(molecule)
    except Chem.MolSanitizeException as error:
        raise InputError(
            f"the bonds and formal charges are inconsistent (RDKit, counting from 0: {error})"
        ) from error
    return molecule


def check_elements(numbers: Any, elements: Collection[int]) -> None:
    """Raise `InputError` if an atomic number in `numbers` is not in `elements`."""
    if unsupported := sorted(set(np.asarray(numbers).tolist()).difference(elements)):
        if 0 in unsupported:
            raise InputError("the molecule has a dummy atom; expected real elements")
        symbols = ", ".join(chemical_symbols[number] for number in unsupported)
        supported = " ".join(chemical_symbols[number] for number in sorted(elements))
        raise InputError(f"the element {symbols} is unsupported; the model supports {supported}")


def _convert_atoms(atoms: Atoms, charge: int | None, elements: Collection[int]) -> Structure:
    check_elements(atoms.numbers, elements)
    if atoms.pbc.any():
        raise InputError(
            f"the atoms are periodic; {PERIODIC_HINT}. For unwrapped molecules, set pbc=False"
        )
    spins = (atoms.info.get(key, 1) for key in ("spin", "multiplicity"))
    if atoms.get_initial_magnetic_moments().any() or any(spin not in (0, 1) for spin in spins):
        raise InputError("the atoms have a spin or magnetic moments; radicals are unsupported")
    charge, atom_charges = atoms.info.get("charge", charge), atoms.get_initial_charges()
    name = str(atoms.info.get("name", "")) or atoms.get_chemical_formula()
    notes = (ASSUMED_CHARGE_NOTE,) * (charge is None and not atom_charges.any())
    try:
        structure = _assemble_closed_shell(name, atoms, charge, atom_charges)
    except InputError as error:
        if completed := _assemble_from_bond_table(name, atoms, charge):
            structure, notes = completed, (PERCEIVED_CHARGE_NOTE,) * (charge is None)
        elif valence.is_flat(atoms.positions):
            raise InputError(
                f"{error}. If these planar coordinates are a 2D drawing, provide 3D coordinates"
            ) from None
        else:
            raise
    else:  # `check_closed_shell` accepts some dianions, such as phosphates, as neutral
        if not structure.charge and ions.has_anionic_oxygen(atoms, structure):
            completed = _assemble_from_bond_table(name, atoms, charge)
            if completed and completed.charge:
                structure, notes = completed, (PERCEIVED_CHARGE_NOTE,)
    names = tuple(map(str, atoms.arrays.get("atomtypes", ())))
    return replace(structure, notes=notes, atom_names=names)


def _assemble_closed_shell(
    name: str, atoms: Atoms, charge: int | None, atom_charges: np.ndarray
) -> Structure:
    structure = assemble_structure(name, atoms.numbers, atoms.positions, charge, atom_charges)
    valence.reject_2d_coordinates(structure)
    valence.check_closed_shell(structure)
    return structure


def _assemble_from_bond_table(name: str, atoms: Atoms, charge: int | None) -> Structure | None:
    """Return the structure with the charges that a file's bonds imply, or None if it has none."""
    if ions.MULTIPLE_BONDS_KEY in atoms.info:
        with suppress(InputError):
            if (charges := ions.perceive_charges(atoms, is_strict=charge is None)) is not None:
                return _assemble_closed_shell(name, atoms, charge, charges)
    return None


def _convert_rdkit(molecule: Chem.Mol, elements: Collection[int]) -> Structure:
    if molecule.NeedsUpdatePropertyCache():
        molecule = sanitize_molecule(Chem.Mol(molecule))
    atoms = _list_atoms(molecule)
    check_elements([atom.GetAtomicNum() for atom in atoms], elements)
    for atom in filter(Chem.Atom.GetNumRadicalElectrons, atoms):
        raise InputError(
            f"atom {atom.GetIdx() + 1} ({atom.GetSymbol()}) has an unpaired electron or an "
            "incomplete octet; radicals, carbenes, nitrenes, and nitrenium and oxenium ions are "
            "unsupported"
        )
    if not atoms:
        raise InputError("the molecule has no atoms")
    lacks_hydrogens = molecule.GetNumAtoms(onlyExplicit=False) > len(atoms)
    notes: tuple[str, ...] = ("added hydrogens",) if lacks_hydrogens else ()
    if not _needs_conformer(molecule, lacks_hydrogens):
        try:
            complete = conformers.add_hydrogens(molecule) if lacks_hydrogens else molecule
            return _convert_conformer(complete, notes)
        except InputError:
            if molecule.GetConformer().GetPositions()[:, 2].any():  # otherwise a 2D drawing
                raise
    conformers.check_embeddable(molecule, "provide a 3D structure with hydrogens")
    notes = (*notes, "made a 3D conformer")
    if not stereo.has_unspecified_stereo(molecule):
        return _convert_conformer(conformers.embed(molecule), notes)
    isomer = stereo.embed_canonically(molecule)
    note = stereo.CHOICE_NOTE_PREFIX + stereo.format_smiles(isomer)
    return _convert_conformer(isomer, (*notes, note))


def _needs_conformer(molecule: Chem.Mol, lacks_hydrogens: bool) -> bool:
    if not molecule.GetNumConformers() or not molecule.GetConformer().Is3D():
        return True
    return lacks_hydrogens and not molecule.GetConformer().GetPositions()[:, 2].any()


def _convert_conformer(molecule: Chem.Mol, notes: tuple[str, ...]) -> Structure:
    atoms = _list_atoms(molecule)
    bonds = molecule.GetSubstructMatches(_ANY_BOND, uniquify=False, maxMatches=8 * len(atoms))
    pairs = np.array(bonds, dtype=int).reshape(-1, 2).T
    structure = assemble_structure(
        molecule.GetProp("_Name").strip() if molecule.HasProp("_Name") else "",
        np.array([atom.GetAtomicNum() for atom in atoms]),
        molecule.GetConformer().GetPositions(),
        atom_charges=np.array([atom.GetFormalCharge() for atom in atoms]),
        bonds=pairs[:, pairs[0] < pairs[1]],
    )
    lengths = valence.compute_relative_bond_lengths(structure)
    for bond in np.flatnonzero(lengths > _MAX_RELATIVE_BOND_LENGTH):
        first, second = map(structure.format_atom_label, structure.bonds[:, bond])
        raise InputError(
            f"{first} and {second} are too far apart for their bond, at {lengths[bond]:.1f} times "
            "their covalent radii; expected 3D coordinates in Å"
        )
    valence.reject_2d_coordinates(structure)
    return replace(structure, notes=notes, lewis=molecule)


def _list_atoms(molecule: Chem.Mol) -> list[Chem.Atom]:
    return list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))  # GetAtoms is slow
