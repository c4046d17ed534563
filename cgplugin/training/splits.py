"""A data set's training and validation frames, and the system in which its models run."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.transfer import transfer_force_field
from cgplugin.dynamics.boxes import scale_molecule_centers
from cgplugin.numerics.cells import compute_volume, invert_cell, to_lower_triangular
from cgplugin.numerics.statistics import resample_indices


@dataclass(frozen=True, eq=False)
class DatasetSplit:
    """The two parts of one data set, from `Dataset.split`."""

    training: Dataset
    validation: Dataset

    @cached_property
    def _mean_cell(self) -> np.ndarray:
        """The first frame's cell, scaled to the mean volume, which a barostat changes."""
        cells = np.asarray(self.training.cells, float)
        return cells[0] * (compute_volume(cells).mean() / compute_volume(cells[0])) ** (1 / 3)

    @property
    def cell(self) -> np.ndarray | None:
        """The lower-triangular cell (3, 3) in Å in which models run, or None without one."""
        return None if self.training.cells is None else to_lower_triangular(self._mean_cell)[0]

    def sample_starts(
        self, weights: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `count` training frames, drawn by `weights` and scaled into `cell`."""
        data = self.training.select_frames(resample_indices(weights, count, rng))
        if data.cells is None:
            return data.positions
        mean_cell, starts = self._mean_cell, []
        for positions, cell in zip(data.positions, data.cells.astype(float), strict=True):
            # MD engines replace a cell vector by an equivalent one when the shear grows too large.
            shear = np.rint(cell @ invert_cell(mean_cell))
            target_cell = shear @ mean_cell if abs(np.linalg.det(shear) - 1) < 0.5 else mean_cell
            starts.append(scale_molecule_centers(data.mapping, positions, cell, target_cell))
        return (np.array(starts) @ to_lower_triangular(mean_cell)[1]).astype(np.float32)

    def adapt_force_field(self, force_field: ForceField) -> ForceField:
        """Return `force_field` for this data set's beads and `cell`."""
        if force_field.mapping == self.training.mapping:
            return replace(force_field, cell=self.cell)
        starts = self.sample_starts(self.training.weights, 64, np.random.default_rng(0))
        return transfer_force_field(force_field, self.training.mapping, starts, self.cell)
