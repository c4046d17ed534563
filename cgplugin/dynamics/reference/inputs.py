"""The start structure of a reference, from a file, a SMILES or a sequence."""

import os
from pathlib import Path

from cgplugin.chemistry.structure import Structure
from cgplugin.dynamics.reference.planning import check_pdb_size
from cgplugin.io.topology import read_structure
from cgplugin.preparation.inputs import is_molecule_source, load_structure
from cgplugin.runtime.files import PathLike, get_format_suffix


def load_start_structure(
    molecule: PathLike | None,
    *,
    sequence: str | None = None,
    caps: bool = False,
    ph: float | None = None,
    has_system: bool = False,
    has_calculator: bool = False,
) -> Structure:
    """Return the structure of `molecule` or `sequence`, with `notes` on any preparation.

    A serialized System fixes the atoms, so its structure is not repaired. A calculator takes any
    topology file as it is, such as a periodic crystal without hydrogens.
    """
    if molecule and os.path.isfile(molecule):  # noqa: PTH113
        if get_format_suffix(Path(molecule)) == ".pdb":
            check_pdb_size(molecule)
        is_unmodified = not (sequence or caps or ph is not None or is_molecule_source(molecule))
        if has_calculator and is_unmodified:
            return read_structure(molecule)
    repair = not (has_system or has_calculator)
    return load_structure(molecule, sequence=sequence, caps=caps, ph=ph, repair=repair)
