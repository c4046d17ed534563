"""The choice of the ligands, ions and water that remain in a prepared structure."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cgplugin.errors import InputError
from cgplugin.preparation.hydrogens import add_water_hydrogens
from cgplugin.preparation.residues import Residue, format_count
from cgplugin.preparation.small_molecules import infer_residue_bonds, protonate_ligand


def select_ligands(
    residues: list[Residue], keep: Sequence[str], has_solvent: bool, notes: list[str]
) -> list[Residue]:
    """Return the `residues` that remain, with their hydrogens and bonds, and note the others.

    An organic molecule remains if it has hydrogens. Water and ions remain with `has_solvent`, which
    means that they fill a periodic box. `keep` lists more residues, as NAME or NAME=SMILES.
    """
    smiles = {name.strip(): text for name, _, text in (item.partition("=") for item in keep)}
    names = dict.fromkeys(residue.name for residue in residues)
    for name in (name for name in smiles if name not in names):
        raise InputError(
            f"`keep` names {name!r}; expected one of the structure's ligands, ions or water: "
            f"{', '.join(names) or 'it has none'}"
        )
    retained, removed_ligands, removed_solvent = [], Counter[str](), Counter[str]()
    for residue in residues:
        if 0 in residue.numbers:
            removed_solvent[residue.name] += 1
            continue
        if smiles.get(residue.name):
            protonate_ligand(residue, smiles[residue.name])
        elif 6 not in residue.numbers:
            if not (has_solvent or residue.name in smiles):
                removed_solvent[residue.name] += 1
                continue
        elif not _has_hydrogen_on_carbon(residue):
            if residue.name in smiles:
                raise InputError(
                    f"{residue} lacks hydrogens, and a PDB file has no bond orders; give its "
                    f"SMILES too, with `keep={residue.name}=SMILES`"
                )
            removed_ligands[residue.name] += 1
            continue
        if residue.name != "HOH":
            atom_names = list(residue.atoms)
            residue.bonds = [
                (atom_names[i], atom_names[j]) for i, j in infer_residue_bonds(residue)
            ]
        elif len(residue.atoms) < 3:
            add_water_hydrogens(residue)
        retained.append(residue)
    if removed_ligands:
        notes.append(
            f"Removed ligands that lack hydrogens: {_format_counts(removed_ligands)}; "
            "`cgplugin prepare` retains one with `keep=NAME=SMILES`"
        )
    if removed_solvent:
        notes.append(
            f"Removed water and ions: {_format_counts(removed_solvent)}; `cgplugin prepare` "
            "retains them with `keep=NAME`"
        )
    if retained:
        notes.append(f"Kept {_format_counts(Counter(residue.name for residue in retained))}")
    return retained


def _has_hydrogen_on_carbon(residue: Residue) -> bool:
    """Detect a full set of hydrogens; many entries have only the polar ones."""
    elements = np.sort(residue.numbers[infer_residue_bonds(residue)], axis=1)
    return bool((elements == [1, 6]).all(axis=1).any())


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({format_count(n, 'residue')})" for name, n in counts.items())
