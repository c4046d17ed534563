"""Padded full neighbor lists, which the device rebuilds when a bead has crossed half the skin.

Each evaluation compacts the Verlet list to the pairs within the cutoff, in ascending order of the
neighbor's index. Sums over pairs therefore do not depend on when the Verlet list was built.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from cgplugin.cg.forcefield import ForceField
from cgplugin.engine.gpu.primitives import (
    allocate_zeros,
    compute_displacement,
    dot,
    get_tile_rows,
    kernel,
    load_vector,
    scale_vector,
    store_vector,
    upload_array,
)
from cgplugin.numerics.cells import compute_widths
from cgplugin.numerics.unwrap import pack_cell

SKIN = 2.0  # Å
MAX_STATIC_BEAD_COUNT = 96  # up to this size, the Verlet list holds all pairs and is built once
MIN_CELL_LIST_BEAD_COUNT = 1_000
INITIAL_CAPACITY = 32
_GROWTH_FACTOR = 1.25
_TILE_SIZE = 256


@triton.jit
def _compute_bin(position, reciprocal, bin_count):
    fraction = dot(position, load_vector(reciprocal))
    scaled = (fraction - tl.floor(fraction)) * bin_count
    return tl.minimum(tl.where(scaled > 0, scaled, 0.0).to(tl.int32), bin_count - 1)  # NaN gives 0


@kernel
def _mark_stale_replicas(
    positions, anchors, boxes, stale, bead_bins, row_count, bead_count, bins_x, bins_y, bins_z,
    max_squared_displacement, ROWS: tl.constexpr,
):  # fmt: skip
    rows, in_range = get_tile_rows(row_count, ROWS)
    replicas, position = rows // bead_count, load_vector(positions + 3 * rows)
    moved = compute_displacement(load_vector(anchors + 3 * rows), position, boxes, False)
    tl.store(stale + replicas, 1, ~(dot(moved, moved) <= max_squared_displacement))
    reciprocal = boxes + 18 * replicas + 9
    index = _compute_bin(position, reciprocal, bins_x) * bins_y
    index = (index + _compute_bin(position, reciprocal + 3, bins_y)) * bins_z
    tl.store(bead_bins + rows, index + _compute_bin(position, reciprocal + 6, bins_z), in_range)


@kernel
def _fill_bins(
    stale, bead_bins, bin_members, bin_sizes, overflow, bead_count, bins_x, bins_y, bins_z,
    bin_capacity, BLOCK: tl.constexpr,
):  # fmt: skip
    """Collect the rows of one bin per program, by a scan over the replica's bin indices."""
    index, bin_count = tl.program_id(0), bins_x * bins_y * bins_z
    replica = index // bin_count
    if tl.load(stale + replica) != 0:
        size = 0
        for start in range(0, bead_count, BLOCK):
            beads = start + tl.arange(0, BLOCK)
            rows = replica * bead_count + beads
            inside = tl.load(bead_bins + rows, beads < bead_count, other=-1) == index % bin_count
            added = tl.sum(inside.to(tl.int32))
            if added > 0:
                slots = size + tl.cumsum(inside.to(tl.int32), 0) - 1
                stored = inside & (slots < bin_capacity)
                tl.store(bin_members + index * bin_capacity + slots, rows, stored)
            size += added
        tl.store(bin_sizes + index, size)
        tl.store(overflow + 1, 1, size > bin_capacity)


@kernel
def _build_verlet_list(
    positions, anchors, boxes, stale, bead_bins, bin_members, bin_sizes, types, type_tables,
    exclusions, unsorted, candidates, candidate_tables, candidate_counts, overflow, row_count,
    bead_count, bins_x, bins_y, bins_z, bin_capacity, capacity, type_count, exclusion_count,
    squared_radius, PERIODIC: tl.constexpr, SORT: tl.constexpr, ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
):  # fmt: skip
    """Search the adjacent bins. Without a cell list, each replica is a single bin."""
    rows, in_range = get_tile_rows(row_count, ROWS)
    replicas, lanes = rows // bead_count, tl.arange(0, SLOTS)[None, :]
    active = in_range & (tl.load(stale + replicas) != 0)
    if tl.max(active.to(tl.int32)) > 0:
        position, home = load_vector(positions + 3 * rows), tl.load(bead_bins + rows)
        store_vector(anchors + 3 * rows, 1, position, active)
        counts = tl.zeros((ROWS, 1), tl.int32)
        span_y, span_z = tl.minimum(bins_y, 3), tl.minimum(bins_z, 3)
        for offset in range(tl.minimum(bins_x, 3) * span_y * span_z):
            x = (home // (bins_y * bins_z) + offset // (span_y * span_z) + bins_x - 1) % bins_x
            y = (home // bins_z + offset // span_z % span_y + bins_y - 1) % bins_y
            z = (home + offset % span_z + bins_z - 1) % bins_z
            bins = ((replicas * bins_x + x) * bins_y + y) * bins_z + z
            sizes = tl.minimum(tl.load(bin_sizes + bins, active, other=0), bin_capacity)
            for start in range(0, tl.max(sizes), SLOTS):
                valid = start + lanes < sizes
                others = tl.load(bin_members + bins * bin_capacity + start + lanes, valid, other=0)
                vector = compute_displacement(
                    position, load_vector(positions + 3 * others), boxes + 18 * replicas, PERIODIC
                )
                within = valid & (others != rows) & (dot(vector, vector) < squared_radius)
                slots = counts + tl.cumsum(within.to(tl.int32), 1) - 1
                tl.store(unsorted + rows * capacity + slots, others, within & (slots < capacity))
                counts += tl.sum(within.to(tl.int32), 1, keep_dims=True)
        tl.store(candidate_counts + rows, counts, active)
        tl.store(overflow, 1, tl.max(counts) > capacity)
        tl.debug_barrier()

        counts, beads = tl.minimum(counts, capacity), rows % bead_count
        max_count, table_row = tl.max(counts), type_tables + tl.load(types + beads) * type_count
        for start in range(0, max_count, SLOTS):
            valid = start + lanes < counts
            others = tl.load(unsorted + rows * capacity + start + lanes, valid, other=0)
            other_beads = others % bead_count
            tables = tl.load(table_row + tl.load(types + other_beads))
            for index in range(exclusion_count):
                excluded = tl.load(exclusions + beads * exclusion_count + index)
                tables = tl.where(other_beads == excluded, -1, tables)
            ranks = tl.zeros((ROWS, SLOTS), tl.int32)
            if SORT:
                for index in range(max_count):
                    entry = tl.load(unsorted + rows * capacity + index, index < counts, other=0)
                    ranks += ((counts > index) & (entry < others)).to(tl.int32)
            else:
                ranks += start + lanes
            tl.store(candidates + rows * capacity + ranks, others, valid)
            tl.store(candidate_tables + rows * capacity + ranks, tables, valid)


@kernel
def _select_pairs(
    positions, boxes, stale, candidates, candidate_tables, candidate_counts, neighbors, tables,
    distances, directions, neighbor_counts, row_count, bead_count, capacity, squared_cutoff,
    PERIODIC: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    rows, in_range = get_tile_rows(row_count, ROWS)
    replicas, position = rows // bead_count, load_vector(positions + 3 * rows)
    tl.store(stale + replicas, 0)
    sizes = tl.minimum(tl.load(candidate_counts + rows, in_range, other=0), capacity)
    counts = tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, tl.max(sizes), SLOTS):
        sources = start + tl.arange(0, SLOTS)[None, :]
        valid = sources < sizes
        others = tl.load(candidates + rows * capacity + sources, valid, other=0)
        pair_tables = tl.load(candidate_tables + rows * capacity + sources, valid, other=-1)
        vector = compute_displacement(
            position, load_vector(positions + 3 * others), boxes + 18 * replicas, PERIODIC
        )
        squared = dot(vector, vector)
        within, distance = valid & (squared < squared_cutoff), tl.sqrt(squared)
        slots = counts + tl.cumsum(within.to(tl.int32), 1) - 1
        tl.store(neighbors + rows * capacity + slots, others, within)
        tl.store(tables + rows * capacity + slots, pair_tables, within)
        tl.store(distances + rows * capacity + slots, distance, within)
        direction = scale_vector(1.0 / tl.maximum(distance, 1e-12), vector)
        store_vector(directions + 3 * rows * capacity + slots, capacity, direction, within)
        counts += tl.sum(within.to(tl.int32), 1, keep_dims=True)
    tl.store(neighbor_counts + rows, counts, in_range)


class NeighborList:
    """The pairs within the force field's cutoff, for device positions (replicas, beads, 3).

    After `update_pairs`, the first `counts[row]` slots of a row hold its `neighbors` (as rows),
    their non-bonded `tables` or -1, `distances` in Å, and unit `directions` toward them.
    """

    def __init__(self, force_field: ForceField, positions: torch.Tensor) -> None:
        self._positions, self._cutoff, device = positions, force_field.cutoff, positions.device
        self._replica_count, self._bead_count, _ = positions.shape
        self.row_count = self._replica_count * self._bead_count
        slot_count = min(32, max(8, triton.next_power_of_2(self._bead_count - 1)))
        self.tile = {"ROWS": _TILE_SIZE // slot_count, "SLOTS": slot_count}
        self.grid = (triton.cdiv(self.row_count, self.tile["ROWS"]),)
        self._is_static = self._bead_count <= MAX_STATIC_BEAD_COUNT
        excluded = force_field.mapping.exclusion_matrix
        lengths = np.diff(excluded.indptr)
        exclusions = np.full((self._bead_count, lengths.max()), -1)
        exclusions[np.arange(lengths.max()) < lengths[:, None]] = excluded.indices
        self._types, self._type_tables, self._exclusions = (
            upload_array(array, device, torch.int32)
            for array in (
                force_field.mapping.type_indices,
                force_field.pair_table_indices,
                exclusions,
            )
        )
        self._anchors = torch.full_like(positions, torch.nan)
        self._boxes = allocate_zeros((self._replica_count, 6, 3), device, torch.float64)
        self._stale = self._allocate_integers(self._replica_count)
        self._overflow = self._allocate_integers(2)  # of the Verlet list, and of a bin
        self.counts, self._candidate_counts, self._bead_bins = (
            self._allocate_integers(self.row_count) for _ in range(3)
        )
        self._cells: np.ndarray | None = None
        self._skin, self._bin_counts = SKIN, (1, 1, 1)
        self._allocate_bins(self._bead_count)
        self._allocate_pairs(self._bead_count if self._is_static else INITIAL_CAPACITY)
        if self._is_static:
            self._rebuild_stale_lists(math.inf)

    def set_cells(self, cells: np.ndarray | None) -> bool:
        """Set the cells (replicas, 3, 3), and return whether the kernels' arguments changed."""
        if np.array_equal(cells, self._cells):  # type: ignore[arg-type]
            return False
        previous = self._cells is None, self._skin, self._bin_counts
        self._cells, self._skin, self._bin_counts = None, SKIN, (1, 1, 1)
        if cells is not None:
            self._cells = cells.copy()
            self._boxes.copy_(torch.from_numpy(pack_cell(cells)))
            widths = compute_widths(cells).min(axis=0)
            self._skin = float(min(SKIN, widths.min() / 2 - self._cutoff))
            if self._bead_count >= MIN_CELL_LIST_BEAD_COUNT and not self._is_static:
                counts = np.where(cells.any(axis=2).all(axis=0), widths, 0)
                counts = counts // (self._cutoff + self._skin)
                counts = counts.clip(1, max(4, round(self._bead_count ** (1 / 3))))
                self._bin_counts = tuple(counts.astype(int).tolist())
        if self._bin_counts != previous[2]:
            self._allocate_bins(INITIAL_CAPACITY)
        self._anchors.fill_(torch.nan)
        return previous != (self._cells is None, self._skin, self._bin_counts)

    def update_pairs(self) -> None:
        """Launch the kernels that bring the list up to date. This does not synchronize."""
        if not self._cutoff:
            return
        if not self._is_static:
            self._rebuild_stale_lists(self._cutoff + self._skin)
        _select_pairs[self.grid](
            self._positions, self._boxes, self._stale, self._candidates, self._candidate_tables,
            self._candidate_counts, self.neighbors, self.tables, self.distances, self.directions,
            self.counts, self.row_count, self._bead_count, self.capacity, float(self._cutoff) ** 2,
            PERIODIC=self._cells is not None, **self.tile,
        )  # fmt: skip

    def grow_after_overflow(self) -> bool:
        """Enlarge the buffers and return True if any update since the last call dropped pairs."""
        list_overflow, bin_overflow = self._overflow.tolist()
        if bin_overflow:
            size = max(self._bin_capacity, int(self._bin_sizes.max()))
            self._allocate_bins(math.ceil(_GROWTH_FACTOR * size))
        if list_overflow:
            size = max(self.capacity, int(self._candidate_counts.max()))
            self._allocate_pairs(math.ceil(_GROWTH_FACTOR * size))
        if list_overflow or bin_overflow:
            self._overflow.zero_()
            self._anchors.fill_(torch.nan)
        return bool(list_overflow or bin_overflow)

    def _allocate_integers(self, *shape: int) -> torch.Tensor:
        return allocate_zeros(shape, self._positions.device, torch.int32)

    def _allocate_pairs(self, capacity: int) -> None:
        self.capacity = 8 * triton.cdiv(min(capacity, self._bead_count), 8)
        shape, device = (self.row_count, self.capacity), self._positions.device
        self.directions = allocate_zeros((self.row_count, 3, self.capacity), device)
        self.distances = allocate_zeros(shape, device)
        self._candidates, self._candidate_tables, self.neighbors, self.tables = (
            self._allocate_integers(*shape) for _ in range(4)
        )

    def _allocate_bins(self, capacity: int) -> None:
        bin_count = math.prod(self._bin_counts)
        self._bin_capacity = capacity if bin_count > 1 else self._bead_count
        self._bin_sizes = self._allocate_integers(self._replica_count * bin_count)
        self._bin_members = self._allocate_integers(len(self._bin_sizes) * self._bin_capacity)
        if bin_count == 1:
            self._bin_sizes.fill_(self._bead_count)
            torch.arange(self.row_count, out=self._bin_members)

    def _rebuild_stale_lists(self, radius: float) -> None:
        has_cell_list = math.prod(self._bin_counts) > 1
        _mark_stale_replicas[(triton.cdiv(self.row_count, 128),)](
            self._positions, self._anchors, self._boxes, self._stale, self._bead_bins,
            self.row_count, self._bead_count, *self._bin_counts, (0.499 * self._skin) ** 2,
            ROWS=128,
        )  # fmt: skip
        if has_cell_list:
            _fill_bins[(len(self._bin_sizes),)](
                self._stale, self._bead_bins, self._bin_members, self._bin_sizes, self._overflow,
                self._bead_count, *self._bin_counts, self._bin_capacity, BLOCK=512, num_warps=1,
            )  # fmt: skip
        _build_verlet_list[self.grid](
            self._positions, self._anchors, self._boxes, self._stale, self._bead_bins,
            self._bin_members, self._bin_sizes, self._types, self._type_tables, self._exclusions,
            self.neighbors, self._candidates, self._candidate_tables, self._candidate_counts,
            self._overflow, self.row_count, self._bead_count, *self._bin_counts, self._bin_capacity,
            self.capacity, len(self._type_tables), self._exclusions.shape[1], radius**2,
            PERIODIC=self._cells is not None, SORT=has_cell_list, **self.tile,
        )  # fmt: skip
