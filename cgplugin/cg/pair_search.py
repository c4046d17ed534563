"""The search for close pairs of beads in many frames, for fitting and analysis."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cgplugin.cg.mapping import Mapping
from cgplugin.numerics.cell_list import MAX_ALL_PAIRS_BEAD_COUNT, PairRules, PairSearch
from cgplugin.numerics.cells import apply_minimum_image

_MAX_BLOCK_PAIR_COUNT = 400_000  # ordered pairs, so that a block takes a few megabytes


@dataclass(frozen=True)
class FramePairs:
    """The pairs of beads within a cutoff in a block of frames. Every array has shape (pairs,)."""

    frames: np.ndarray  # frame indices
    first: np.ndarray  # bead indices
    second: np.ndarray
    distances: np.ndarray  # Å
    is_nonbonded: np.ndarray  # in different molecules, or more than two bonds apart


class FramePairSearch:
    """Find the pairs of the beads of `mapping` that are closer than `cutoff` in Å."""

    def __init__(self, mapping: Mapping, cutoff: float) -> None:
        self._cutoff = float(cutoff)
        table_indices = np.zeros((len(mapping.type_names),) * 2)
        self._search = PairSearch(build_pair_rules(mapping, table_indices))

    def __call__(self, positions: np.ndarray, cells: np.ndarray | None) -> Iterator[FramePairs]:
        """Yield the pairs in blocks, for `positions` (frames, beads, 3) in any `cells`, in Å."""
        bead_count = positions.shape[1]
        uses_all_pairs = bead_count <= MAX_ALL_PAIRS_BEAD_COUNT
        block_size = max(1, _MAX_BLOCK_PAIR_COUNT // bead_count**2) if uses_all_pairs else 1
        search_cutoff = np.inf if uses_all_pairs else self._cutoff
        for start in range(0, len(positions), block_size):
            block = positions[start : start + block_size].astype(float, order="C")
            block_cells = None
            if cells is not None:
                block_cells = cells[start : start + block_size].astype(float, order="C")
            search_cell = None if uses_all_pairs or block_cells is None else block_cells[0]
            first, second, table_indices = self._search(block[0], search_cell, search_cutoff).T
            vectors = apply_minimum_image(block[:, first] - block[:, second], block_cells)
            distances = np.sqrt(np.vecdot(vectors, vectors))
            frames, pairs = np.nonzero(distances < self._cutoff)
            yield FramePairs(
                frames + start,
                first[pairs],
                second[pairs],
                distances[frames, pairs],
                table_indices[pairs] >= 0,
            )


def compute_bead_spacing(positions: np.ndarray) -> float:
    """Return the median nearest-neighbor distance in Å of one frame (beads, 3)."""
    from scipy.spatial import KDTree  # slow to import, and running a model does not need it

    return float(np.median(KDTree(positions).query(positions, 2)[0][:, 1]))


def build_pair_rules(mapping: Mapping, table_indices: np.ndarray) -> PairRules:
    """Return the exclusions of `mapping` and the non-bonded `table_indices` (types, types)."""
    exclusions = mapping.exclusion_matrix
    arrays = mapping.type_indices, table_indices, exclusions.indptr, exclusions.indices
    return PairRules(*(np.array(array, np.int32, order="C") for array in arrays))
