"""Atomic multipoles summed onto the beads of a coarse-grained mapping."""

import numpy as np
from ase import Atoms

from cgplugin.cg.mapping import Mapping
from cgplugin.electrostatics.equivalence import average_charges, find_equivalent_atoms
from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.conformers import predict_conformers
from cgplugin.multipoles.model import MultipoleModel, Prediction
from cgplugin.multipoles.moments import Multipoles
from cgplugin.runtime.files import PathLike


def bead_multipoles(mapping: Mapping, atomic: Multipoles) -> Multipoles:
    """Return each bead's moments about its center. The molecular moments are conserved exactly.

    An atom that belongs to no bead contributes to the bead that is the fewest bonds away.
    """
    atom_count = len(mapping.molecule)
    if len(atomic.charges) != atom_count or (
        isinstance(atomic, Prediction)
        and tuple(atomic.structure.numbers) != mapping.molecule.numbers
    ):
        raise InputError(
            f"atomic must hold the mapping's {atom_count} atoms in the mapping's order, got "
            f"{len(atomic.charges)} atoms that do not match them"
        )
    bead_indices, centers = _assign_beads(mapping), mapping.position_matrix() @ atomic.positions
    rows = np.zeros((len(mapping), tensors.WIDTH))
    moments = [atomic.translate_moments(centers[bead_indices], order) for order in range(4)]
    np.add.at(rows, bead_indices, tensors.pack_all(moments))
    return Multipoles.from_packed(centers, rows)


def compute_bead_charges(
    mapping: Mapping,
    frames: np.ndarray,
    charge: int | None = None,
    model: MultipoleModel | PathLike = "multipoles",
) -> np.ndarray:
    """Return bead charges in e, averaged over equivalent atoms and `frames` (T, N, 3) in Å."""
    atoms = Atoms(mapping.molecule.numbers, frames[0], info={"charge": charge or 0})
    predictions = predict_conformers(atoms, frames, model)
    classes = find_equivalent_atoms(predictions[0].structure)
    return np.bincount(_assign_beads(mapping), average_charges(predictions, classes)[classes])


def _assign_beads(mapping: Mapping) -> np.ndarray:
    atoms = range(len(mapping.molecule))
    for atom in sorted(set(atoms) - set(mapping.atom_to_nearest_bead)):
        raise InputError(
            f"atom {atom} ({mapping.molecule.format_atom_label(atom)}) is not connected to any "
            "bead, so its charge would be lost; assign it to a bead"
        )
    return np.array([mapping.atom_to_nearest_bead[atom] for atom in atoms])
