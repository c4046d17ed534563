"""Radial distribution functions between the beads of different molecules."""

from collections.abc import Sequence

import numpy as np

from cgplugin.cg.mapping import Mapping
from cgplugin.cg.pair_search import FramePairSearch
from cgplugin.numerics.cells import compute_volume
from cgplugin.reports.sampling import GROUP_COUNT, estimate_variance

BIN_WIDTH = 0.05  # Å


class RadialDistribution:
    """An accumulator of g(r) for each pair of bead `types`, up to `cutoff` in Å."""

    def __init__(self, mapping: Mapping, types: Sequence[str], cutoff: float) -> None:
        self.edges = np.arange(int(cutoff / BIN_WIDTH) + 1) * BIN_WIDTH
        self.radii = self.edges[1:] - BIN_WIDTH / 2
        self._search = FramePairSearch(mapping, self.edges[-1])
        self._types, self._molecules = list(types), mapping.molecule_indices
        # All other types have the index len(types).
        self._type_indices = np.array([[*types, name].index(name) for name in mapping.types])
        self._counts = np.zeros((GROUP_COUNT, len(types) + 1, len(types) + 1, len(self.radii)))
        self._inverse_volume_sums = np.zeros(GROUP_COUNT)

    def add_frames(
        self, positions: np.ndarray, cells: np.ndarray, weights: np.ndarray, group: int = 0
    ) -> np.ndarray:
        """Add frames (T, beads, 3) in `cells` (T, 3, 3), both in Å, to a `group` from 0 to 3.

        Returns a measure of each frame's packing (T,): Σ exp(−r / Å) over intermolecular pairs.
        """
        packing, counts = np.zeros(len(positions)), self._counts[group]
        for pairs in self._search(positions, cells):
            mask = self._molecules[pairs.first] != self._molecules[pairs.second]
            frames, distances = pairs.frames[mask], pairs.distances[mask]
            bins = (distances / BIN_WIDTH).astype(int).clip(max=len(self.radii) - 1)
            types = self._type_indices[pairs.first[mask]], self._type_indices[pairs.second[mask]]
            indices = np.ravel_multi_index((*types, bins), counts.shape)
            counts.reshape(-1)[:] += np.bincount(indices, weights[frames], counts.size)
            packing += np.bincount(frames, np.exp(-distances), len(positions))
        self._inverse_volume_sums[group] += float(weights @ (1 / compute_volume(cells)))
        return packing

    def compute_curves(self) -> dict[str, np.ndarray]:
        """Return g(r) at `radii` for each pair of types. It tends to 1 at long distances."""
        total = self._inverse_volume_sums.sum()
        return {pair: sums.sum(0) / total for pair, sums in self._scale_counts().items()}

    def estimate_variances(self) -> dict[str, np.ndarray]:
        """Return the sampling variance of each curve at `radii`."""
        return {
            pair: estimate_variance(sums, self._inverse_volume_sums)
            for pair, sums in self._scale_counts().items()
        }

    def _scale_counts(self) -> dict[str, np.ndarray]:
        """Return the counts (groups, radii) per pair of beads and per Å³ of the shell."""
        composition = np.zeros((self._molecules.max() + 1, len(self._types) + 1))
        np.add.at(composition, (self._molecules, self._type_indices), 1)
        pair_counts = np.outer(composition.sum(0), composition.sum(0)) - composition.T @ composition
        volumes = np.diff(4 / 3 * np.pi * self.edges**3)
        counts = self._counts + self._counts.swapaxes(1, 2)
        return {
            f"{self._types[a]} – {self._types[b]}": counts[:, a, b] / (pair_counts[a, b] * volumes)
            for a, b in zip(*np.triu_indices(len(self._types)), strict=True)
            if pair_counts[a, b]
        }
