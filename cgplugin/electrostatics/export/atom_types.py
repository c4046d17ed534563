"""Atom types in force-field files. Each atom has a unique type, so its frame is unambiguous."""

import numpy as np

from cgplugin.electrostatics.fixed import FixedMultipoles
from cgplugin.electrostatics.frames import AxisType

FIRST_TYPE = 501  # above the types of the AMOEBA force fields
_AXIS_SIGNS = {
    AxisType.BISECTOR: (-1, -1, 1),
    AxisType.Z_BISECT: (1, -1, -1),
    AxisType.THREE_FOLD: (-1, -1, -1),
}


def get_frame_types(fixed: FixedMultipoles, atom: int, first_type: int) -> list[int]:
    """Return the types of the frame's z, x and y atoms, with signs that encode the axis type."""
    signs = _AXIS_SIGNS.get(fixed.frames.axis_types[atom], (1, 1, 1))
    references = zip(signs, fixed.frames.references[atom].tolist(), strict=True)
    return [sign * (first_type + other) for sign, other in references if other >= 0]


def number_classes(classes: np.ndarray) -> list[int]:
    """Return each atom's class, numbered from 0 without gaps, in order of first appearance."""
    indices: dict[int, int] = {}
    return [indices.setdefault(label, len(indices)) for label in classes.tolist()]
