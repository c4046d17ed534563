"""Local coordinate frames, as AMOEBA defines them."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

# Below these limits, thermal motion could move a frame through a geometry where it is undefined.
_MIN_AXIS_SINE = 0.45  # of the angle that defines the x axis, which corresponds to 153°
_MIN_BISECTOR_NORM = 0.5  # of the sum of two unit vectors, which corresponds to 151°
_MIN_PYRAMIDALITY = 0.66  # for Z-bisect and threefold frames, bond angles of about 114°
_MIN_CHIRALITY_SINE = 0.3  # of the angle between the y atom and the xz plane


class AxisType(IntEnum):
    """The ways to build a frame from reference atoms. The values are OpenMM's axis types."""

    Z_THEN_X = 0
    BISECTOR = 1
    Z_BISECT = 2
    THREE_FOLD = 3
    Z_ONLY = 4
    NONE = 5


class LocalFrames(NamedTuple):
    """The definitions of K frames. An atom may have several."""

    atoms: np.ndarray  # (K,), the atom at each frame's origin
    axis_types: np.ndarray  # (K,)
    references: np.ndarray  # (K, 3), the z, x and y atoms, or −1

    @property
    def is_chiral(self) -> np.ndarray:
        """Whether each y axis points away from a y atom, and so is mirrored with the molecule."""
        return (self.axis_types == AxisType.Z_THEN_X) & (self.references[:, 2] >= 0)

    @property
    def is_axial(self) -> np.ndarray:
        """Whether each x axis is arbitrary."""
        return np.isin(self.axis_types, (AxisType.THREE_FOLD, AxisType.Z_ONLY))

    def select_rows(self, indices: np.ndarray) -> LocalFrames:
        """Return the frames at `indices`."""
        return LocalFrames(*(array[indices] for array in self))

    def compute_axes(self, positions: np.ndarray) -> np.ndarray:
        """Return matrices (K, 3, 3) whose rows are the x, y and z axes at `positions` (N, 3)."""
        z, x = self._compute_raw_axes(positions)
        z = _normalize(z + (self.axis_types == AxisType.NONE)[:, None] * [0, 0, 1])
        default_x = np.eye(3)[np.abs(z).argmin(axis=1)]
        y = _normalize(np.cross(z, np.where(self.references[:, 1:2] < 0, default_x, x)))
        is_mirrored = self.is_chiral & (np.vecdot(y, self._compute_offsets(positions)[2]) > 0)
        return np.stack([np.cross(y, z), np.where(is_mirrored[:, None], -y, y), z], axis=1)

    def are_well_defined(self, positions: np.ndarray) -> bool:
        """Return whether every frame is far from a singular geometry at `positions` (N, 3)."""
        z, x = self._compute_raw_axes(positions)
        offsets, axes = self._compute_offsets(positions), self.compute_axes(positions)
        # A reference atom is bonded either to the frame's atom or to its z atom.
        lengths = np.minimum(_compute_norm(offsets), _compute_norm(offsets - offsets[0])).clip(1e-9)
        is_off_axis = np.abs(np.vecdot(offsets[1], axes[:, 0])) > _MIN_AXIS_SINE * lengths[1]
        is_off_plane = np.abs(np.vecdot(offsets[2], axes[:, 1])) > _MIN_CHIRALITY_SINE * lengths[2]
        x_norms = _compute_norm(x).clip(_MIN_BISECTOR_NORM)
        criteria = [  # in the order of `AxisType`
            is_off_axis & (is_off_plane | ~self.is_chiral),
            _compute_norm(z) > _MIN_BISECTOR_NORM,
            np.vecdot(x, axes[:, 0]) > _MIN_PYRAMIDALITY * x_norms,
            _compute_norm(z) > _MIN_PYRAMIDALITY,
        ]
        return bool(np.choose(self.axis_types, [*criteria, True, True]).all())

    def _compute_offsets(self, positions: np.ndarray) -> np.ndarray:
        """Return the vectors (3, K, 3) to the z, x and y atoms, and zero where there is none."""
        offsets = positions[self.references.T] - positions[self.atoms]
        return offsets * (self.references.T >= 0)[..., None]

    def _compute_raw_axes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the z and x directions before orthonormalization."""
        to_z, to_x, to_y = _normalize(self._compute_offsets(positions))
        bisector, z_bisect, three_fold = (
            (self.axis_types == axis_type)[:, None]
            for axis_type in (AxisType.BISECTOR, AxisType.Z_BISECT, AxisType.THREE_FOLD)
        )
        return to_z + to_x * (bisector | three_fold) + to_y * three_fold, to_x + to_y * z_bisect


def _compute_norm(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(vectors, vectors))


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / _compute_norm(vectors).clip(1e-12)[..., None]
