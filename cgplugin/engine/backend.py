"""The interface that every backend implements, and their common input validation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.engine.integration import IntegrationResult, LangevinState
from cgplugin.errors import InputError
from cgplugin.numerics.cells import check_cutoff
from cgplugin.numerics.unwrap import build_spanning_forest, pack_cell, unwrap_in_place


class Backend(ABC):
    """A force field on one device, with the buffers and neighbor lists that persist between calls.

    Arrays are NumPy arrays in Å and eV. A cell that is not passed defaults to the force field's.
    """

    chunk_seconds = 0.5  # the wall time of one `integrate` call that makes its overhead negligible

    def __init__(self, force_field: ForceField) -> None:
        self.force_field, self.bead_count = force_field, len(force_field.mapping)

    @abstractmethod
    def evaluate(
        self, positions: np.ndarray, cells: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return energies (frames,) and forces (frames, beads, 3) at `positions` of that shape.

        `cells` has the shape (frames, 3, 3) or (3, 3), and molecules may be wrapped into them.
        A frame with a non-finite position has a NaN energy.
        """

    @abstractmethod
    def integrate(
        self, state: LangevinState, step_count: int, save_steps: Sequence[int] | np.ndarray = ()
    ) -> IntegrationResult:
        """Advance `state` in place by `step_count` BAOAB steps, in the force field's cell.

        A frame is saved at each of `save_steps`, which are increasing values that `state.step`
        reaches in this call. After a failure, the positions, velocities and step are unchanged.
        The caller may modify `state` between calls.
        """

    def evaluate_frame(
        self, positions: np.ndarray, cell: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the energy and the forces (beads, 3) at `positions` (beads, 3)."""
        energies, forces = self.evaluate(self.validate_positions(positions, 2)[None], cell)
        return float(energies[0]), forces[0]

    def evaluate_with_stress(
        self, positions: np.ndarray, cell: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the results of `evaluate_frame`, and the stress (3, 3) in eV/Å³.

        The stress has no kinetic part, and has the opposite sign of the pressure.
        """
        raise InputError(f"the stress needs `device='cpu'`, got a {type(self).__name__}")

    def check_replica_memory(self, replica_count: int) -> None:  # noqa: B027
        """Raise `InputError` if the buffers for `replica_count` replicas exceed the memory."""

    def open_workers(self, replica_count: int) -> AbstractContextManager[None]:
        """Return a context in which `integrate` distributes the replicas over workers, if any."""
        return nullcontext()

    def validate_positions(self, positions: np.ndarray, ndim: int) -> np.ndarray:
        """Return a contiguous float64 array (beads, 3), or (frames, beads, 3) if `ndim` is 3."""
        positions = np.ascontiguousarray(positions, dtype=float)
        if positions.ndim != ndim or positions.shape[-2:] != (self.bead_count, 3):
            expected = f"({'frames, ' * (ndim == 3)}{self.bead_count}, 3)"
            raise InputError(f"`positions` has the shape {positions.shape}; expected {expected}")
        return positions

    def unwrap_molecules(self, frames: np.ndarray, cell: np.ndarray | None) -> np.ndarray:
        """Return `frames` (frames, beads, 3), or a copy, with no molecule split across `cell`."""
        if cell is not None and len(self._forest):
            frames = frames.copy()
            unwrap_in_place(frames, np.tile(pack_cell(cell), (len(frames), 1, 1)), self._forest)
        return frames

    @cached_property
    def _forest(self) -> np.ndarray:
        return build_spanning_forest(self.bead_count, self.force_field.connectivity)


def broadcast_cells(cells: np.ndarray, frame_count: int) -> np.ndarray:
    """Return `cells` with the shape (frames, 3, 3), or raise `InputError`."""
    if np.shape(cells) not in ((3, 3), (frame_count, 3, 3)):
        raise InputError(
            f"`cells` has the shape {np.shape(cells)}; expected (3, 3) or ({frame_count}, 3, 3)"
        )
    return np.broadcast_to(cells, (frame_count, 3, 3))


def check_cell(force_field: ForceField, cell: np.ndarray) -> None:
    """Raise `InputError` unless `force_field` can be evaluated in `cell` (..., 3, 3)."""
    check_cutoff(cell, force_field.cutoff)
    if force_field.electrostatics:
        raise InputError("bead charges have no cutoff, so they cannot be used in a box")
