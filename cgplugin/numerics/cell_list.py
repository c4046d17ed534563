"""A cell list that finds the pairs of beads within a cutoff, with no limit on their number."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from cgplugin.jit.compiler import entry_point, inlined, kernel
from cgplugin.numerics.cells import compute_widths, invert_cell
from cgplugin.numerics.unwrap import pack_cell
from cgplugin.numerics.vector3 import Lattice, Vector3, apply_minimum_image, dot, load_lattice

MASK_BIT_COUNT = 63  # the number of distance tests whose results fit in one int64
MAX_ALL_PAIRS_BEAD_COUNT = 96  # up to this size, testing all pairs is faster than a search


class PairRules(NamedTuple):
    """The table index of each pair: that of its bead types, or -1 if the pair is excluded."""

    type_indices: np.ndarray  # (beads,)
    table_indices: np.ndarray  # (types, types)
    exclusion_offsets: np.ndarray  # (beads + 1,): the CSR row pointers into `excluded_beads`
    excluded_beads: np.ndarray


def create_empty_rules(bead_count: int) -> PairRules:
    """Return rules that exclude no pair and give every pair the table index 0."""
    shapes = bead_count, (1, 1), bead_count + 1, 0
    return PairRules(*(np.zeros(shape, np.int32) for shape in shapes))


class PairSearch:
    """A search for the pairs with at least one bead in `range(start, stop)`.

    An instance reuses its buffers, so it serves one thread at a time.
    """

    def __init__(self, rules: PairRules, start: int = 0, stop: int | None = None) -> None:
        self._rules, bead_count = rules, len(rules.type_indices)
        self._bead_range = start, bead_count if stop is None else min(stop, bead_count)
        self._scratch = np.empty((4, bead_count + 1), np.int32), np.empty((bead_count, 3))
        self._pairs = np.empty((2, 8 * bead_count, 3), np.int32)
        self._grid_key: tuple | None = None

    def __call__(self, positions: np.ndarray, cell: np.ndarray | None, cutoff: float) -> np.ndarray:
        """Return rows (i, j, table index) with i < j, which are valid until the next call.

        The rows are sorted, so sums over them do not depend on the grid. `positions` (beads, 3) and
        `cutoff` are in Å, and `cutoff` is at most half of the cell's smallest width.
        """
        grid_key = cutoff, None if cell is None else cell.tobytes()
        if grid_key != self._grid_key:
            self._grid = pack_cell(cell), *_build_grid(cell, cutoff, len(positions))
            self._grid_key = grid_key
        inputs = self._rules, positions, *self._grid, cutoff, *self._bead_range, *self._scratch
        while (pair_count := _find_pairs(*inputs, self._pairs)) >= self._pairs.shape[1]:
            self._pairs = np.empty((2, pair_count + pair_count // 4, 3), np.int32)
        return self._pairs[1, :pair_count]


def _build_grid(
    cell: np.ndarray | None, cutoff: float, bead_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the grid's reciprocal vectors (3, 3) and the number of bins along each.

    The grid also repeats in non-periodic directions. Distant beads can then fall into one bin,
    which costs distance tests but does not change the result.
    """
    if not np.isfinite(cutoff):
        return np.zeros((3, 3)), np.ones(3, int)
    cell = np.zeros((3, 3)) if cell is None else cell.copy()
    is_open, open_length = ~cell.any(axis=1), 1.001 * cutoff * max(1, int(bead_count ** (1 / 3)))
    cell[is_open] = np.linalg.svd(cell)[2][3 - is_open.sum() :] * open_length
    bin_counts = np.minimum(compute_widths(cell) // cutoff, bead_count).clip(1).astype(int)
    while bin_counts.prod() > bead_count:
        bin_counts[bin_counts.argmax()] = bin_counts.max() * 3 // 4
    return invert_cell(cell).T.copy(), bin_counts


@inlined
def _locate_bin(point: np.ndarray, axis: np.ndarray, bin_count: int) -> int:
    fraction = dot((point[0], point[1], point[2]), (axis[0], axis[1], axis[2]))
    coordinate = (fraction - np.floor(fraction)) * bin_count
    return min(int(coordinate), bin_count - 1) if coordinate > 0 else 0  # NaN gives 0


@inlined
def _shift_bin(index: int, offset: int, bin_count: int) -> int:
    """Return the same, the next or the previous bin along an axis, for `offset` 0, 1 or 2."""
    index += offset if offset < 2 else bin_count - 1
    return index - bin_count if index >= bin_count else index


@inlined
def _build_cutoff_mask(points: np.ndarray, center: Vector3, lattice: Lattice, cutoff: float) -> int:
    """Return an integer whose bit n is set if `points[n]` is within `cutoff` of `center`."""
    mask = 0
    for n in range(len(points)):
        vector = points[n, 0] - center[0], points[n, 1] - center[1], points[n, 2] - center[2]
        vector = apply_minimum_image(vector, lattice)
        mask |= (1 if dot(vector, vector) < cutoff * cutoff else 0) << n
    return mask


@entry_point
def _find_pairs(
    rules: PairRules,
    positions: np.ndarray,
    packed_cell: np.ndarray,
    axes: np.ndarray,
    bin_counts: np.ndarray,
    cutoff: float,
    bead_start: int,
    bead_stop: int,
    indices: np.ndarray,
    binned_points: np.ndarray,
    pairs: np.ndarray,
) -> int:
    """Return the number of pairs. They are written to `pairs[1]` only if its capacity is larger."""
    bin_starts, bin_stops, bead_bins, binned_beads = indices[0], indices[1], indices[2], indices[3]
    nx, ny, nz = bin_counts[0], bin_counts[1], bin_counts[2]
    bin_starts[:] = 0
    for bead, point in enumerate(positions):
        row = _locate_bin(point, axes[0], nx) * ny + _locate_bin(point, axes[1], ny)
        bead_bins[bead] = row * nz + _locate_bin(point, axes[2], nz)
        bin_starts[bead_bins[bead] + 1] += 1
    for index in range(nx * ny * nz):
        bin_starts[index + 1] += bin_starts[index]
        bin_stops[index] = bin_starts[index]

    # Each bead is tested against the beads before it, and is then inserted into its bin.
    unsorted, pair_count, max_slot = pairs[0], 0, pairs.shape[1] - 1
    lattice = load_lattice(packed_cell)
    for j in range(len(positions)):
        center = positions[j, 0], positions[j, 1], positions[j, 2]
        center_bin, min_partner = bead_bins[j], 0 if j < bead_stop else bead_start
        for dx in range(min(3, nx) if j >= bead_start else 0):
            plane = _shift_bin(center_bin // (ny * nz), dx, nx) * ny
            for dy in range(min(3, ny)):
                row = (plane + _shift_bin(center_bin // nz % ny, dy, ny)) * nz
                for dz in range(min(3, nz)):
                    index = row + _shift_bin(center_bin % nz, dz, nz)
                    for start in range(bin_starts[index], bin_stops[index], MASK_BIT_COUNT):
                        stop = min(start + MASK_BIT_COUNT, bin_stops[index])
                        mask = _build_cutoff_mask(
                            binned_points[start:stop], center, lattice, cutoff
                        )
                        while mask:
                            i = binned_beads[np.uintp(start + trailing_zeros(mask))]
                            mask &= mask - 1
                            if i >= min_partner:
                                pair_slot = np.uintp(min(pair_count, max_slot))
                                unsorted[pair_slot, 0], unsorted[pair_slot, 1] = i, j
                                pair_count += 1
        if j < bead_stop:
            slot = bin_stops[center_bin]
            binned_beads[slot] = j
            binned_points[slot, 0], binned_points[slot, 1], binned_points[slot, 2] = center
            bin_stops[center_bin] += 1
    if pair_count <= max_slot:
        _sort_pairs(rules, unsorted[:pair_count], bin_starts, pairs[1])
    return pair_count


@kernel
def _sort_pairs(
    rules: PairRules, unsorted: np.ndarray, offsets: np.ndarray, pairs: np.ndarray
) -> None:
    """Write the pairs with their table indices, in a stable counting sort by their first bead."""
    offsets[:] = 0
    for pair in unsorted:
        offsets[pair[0] + 1] += 1
    for bead in range(len(offsets) - 1):
        offsets[bead + 1] += offsets[bead]
    for pair in unsorted:
        i, j = np.uintp(pair[0]), np.uintp(pair[1])
        table = rules.table_indices[
            np.uintp(rules.type_indices[i]), np.uintp(rules.type_indices[j])
        ]
        for slot in range(rules.exclusion_offsets[i], rules.exclusion_offsets[pair[0] + 1]):
            table = -1 if rules.excluded_beads[slot] == pair[1] else table
        row = pairs[np.uintp(offsets[i])]
        row[0], row[1], row[2] = pair[0], pair[1], table
        offsets[i] += 1
