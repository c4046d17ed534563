"""Multipoles through quadrupoles that are fixed in local frames, as in AMOEBA."""

from dataclasses import dataclass

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.equivalence import average_by_class, find_equivalent_atoms
from cgplugin.electrostatics.frame_choice import add_distant_references, choose_frames
from cgplugin.electrostatics.frames import AxisType, LocalFrames
from cgplugin.multipoles import tensors
from cgplugin.multipoles.conformers import (
    Conformers,
    MoleculeOrPrediction,
    check_conformer_count,
    predict_conformers,
)
from cgplugin.multipoles.model import MultipoleModel
from cgplugin.multipoles.moments import Multipoles
from cgplugin.multipoles.structure import replace_positions
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress

THOLE_DAMPING = 0.39  # AMOEBA's value; it has no effect until polarizabilities are added
_ODD_IN_X, _ODD_IN_Y = (np.strings.count(tensors.COMPONENTS, axis) % 2 == 1 for axis in "xy")
_XX, _YY, _ZZ = map(tensors.COMPONENTS.index, ("xx", "yy", "zz"))


@dataclass(frozen=True, eq=False)
class FixedMultipoles:
    """Moments that are constant in each atom's local frame, and so rotate with the geometry."""

    structure: Structure
    frames: LocalFrames  # one per atom
    local_multipoles: Multipoles  # along each atom's local axes; the octupoles are zero
    classes: np.ndarray  # (N,); atoms of one class have the same local moments

    def in_lab(self, positions: np.ndarray) -> Multipoles:
        """Return the moments in the laboratory frame for the geometry `positions` (N, 3) in Å."""
        positions = replace_positions(self.structure, positions).positions
        matrices = self.frames.compute_axes(positions).swapaxes(1, 2)
        moments = (tensors.rotate(local, matrices) for local in self.local_multipoles.by_order)
        return Multipoles(positions, *moments)


def fix_multipoles(
    molecule: MoleculeOrPrediction,
    conformers: Conformers = 1,
    *,
    average: bool = True,
    distant_references: bool = True,
    model: MultipoleModel | PathLike = "multipoles",
    progress: Progress = ignore_progress,
) -> FixedMultipoles:
    """Return local-frame moments, averaged over conformers, mirror images and equivalent atoms.

    `conformers` is a count, which includes the input's conformer, or positions (C, N, 3) in Å.
    With `average=False`, the moments are those predicted for one conformer. In a linear group this
    requires `distant_references`, which OpenMM accepts but force-field files cannot express.
    """
    predictions = predict_conformers(molecule, conformers, model, progress)
    if not average:
        check_conformer_count(len(predictions), average)
    structure = predictions[0].structure
    classes = find_equivalent_atoms(structure) if average else np.arange(len(structure))
    frames = choose_frames(structure, classes, [prediction.positions for prediction in predictions])
    if distant_references and not average:
        frames = add_distant_references(frames, structure)

    rows = np.mean([_rotate_into_frames(prediction, frames) for prediction in predictions], axis=0)
    rows[:, tensors.COLUMNS[3]] = 0
    rows[frames.axis_types == AxisType.NONE, 1:] = 0
    rows[np.ix_(frames.is_axial, _ODD_IN_X | _ODD_IN_Y)] = 0
    rows[frames.is_axial, _XX] = rows[frames.is_axial, _YY] = -rows[frames.is_axial, _ZZ] / 2
    if average:
        rows[np.ix_(~frames.is_chiral, _ODD_IN_Y)] = 0
    rows = average_by_class(rows, classes[frames.atoms])[classes]
    frames = frames.select_rows(np.unique(frames.atoms, return_index=True)[1])
    local_multipoles = Multipoles.from_packed(structure.positions, rows)
    return FixedMultipoles(structure, frames, local_multipoles, classes)


def _rotate_into_frames(multipoles: Multipoles, frames: LocalFrames) -> np.ndarray:
    axes = frames.compute_axes(multipoles.positions)
    by_order = (tensors.detrace(moments[frames.atoms]) for moments in multipoles.by_order)
    return tensors.pack_all([tensors.rotate(moments, axes) for moments in by_order])
