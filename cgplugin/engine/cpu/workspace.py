"""The buffers, neighbor lists and threads with which the kernels process a block of replicas."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.engine.backend import check_cell
from cgplugin.engine.cpu import steps
from cgplugin.engine.cpu.packing import (
    PackedNetwork,
    PackedPrior,
    ThreadPartition,
    allocate_activations,
)
from cgplugin.engine.integration import StepBatch
from cgplugin.jit.barrier import abort_barrier, create_barrier
from cgplugin.jit.simd import TILE_ROWS
from cgplugin.numerics.cell_list import MAX_ALL_PAIRS_BEAD_COUNT, PairRules, PairSearch
from cgplugin.numerics.cells import compute_widths
from cgplugin.numerics.unwrap import pack_cell

_SKIN = 2.0  # Å, of the Verlet list


class Workspace:
    """Several small replicas on one thread, or one large replica on `thread_count` threads.

    The neighbor list of small replicas holds all pairs, and is never rebuilt.
    """

    def __init__(
        self,
        force_field: ForceField,
        packed: tuple[PackedPrior, PackedNetwork, PairRules],
        replica_count: int,
        thread_count: int,
        computes_energy: bool,
    ) -> None:
        prior, network, rules = packed
        self._force_field, self._cutoff = force_field, force_field.cutoff
        self._cell: np.ndarray | None = None
        self._packed_cell, self._barrier = pack_cell(None), create_barrier(thread_count)
        buffers = allocate_activations(force_field, network, replica_count, thread_count)
        bead_count, row_count = network.bead_count, replica_count * network.bead_count
        tile_count = -(-row_count // TILE_ROWS)
        edges = [tile_count * n // thread_count * TILE_ROWS for n in range(thread_count + 1)]
        self._arguments, self._searches, self.partitions = [], [], []
        for thread, (start, stop) in enumerate(pairwise(edges)):
            thread_prior = prior if thread_count == 1 else _select_terms(prior, start, stop)
            self._arguments.append((thread_prior, network, buffers[thread]))
            self._searches.append(PairSearch(rules, start, stop))
            neighbors, reference_positions = np.empty((0, 3), np.int32), np.zeros((0, 3))
            if bead_count <= MAX_ALL_PAIRS_BEAD_COUNT and self._cutoff:
                offsets = np.outer(np.arange(replica_count) * bead_count, [1, 1, 0])[:, None]
                all_pairs = self._searches[0](np.zeros((bead_count, 3)), None, np.inf)
                neighbors = (all_pairs + offsets).reshape(-1, 3).astype(np.int32)
            elif self._cutoff:
                reference_positions = np.full((bead_count, 3), np.inf)
            self.partitions.append(
                ThreadPartition(
                    *(start, stop, thread, self._barrier, computes_energy),
                    *(False, self._packed_cell, neighbors, reference_positions, 0.0),
                    *_allocate_pair_buffers(len(neighbors)),
                    *(np.zeros((row_count, 3)), np.zeros(replica_count), np.zeros((3, 3))),
                )
            )

    def set_cell(self, cell: np.ndarray | None) -> None:
        """Validate and apply `cell`. A change invalidates the neighbor lists."""
        if cell is self._cell is None or np.array_equal(cell, self._cell):  # type: ignore[arg-type]
            return
        if cell is not None:
            check_cell(self._force_field, cell)
        self._cell = None if cell is None else np.array(cell, float)
        self._packed_cell[:] = pack_cell(cell)
        self.partitions = [p._replace(is_periodic=cell is not None) for p in self.partitions]
        for partition in self.partitions:
            partition.reference_positions[:] = np.inf

    def evaluate(self, positions: np.ndarray, forces: np.ndarray) -> np.ndarray:
        """Write `forces` (rows, 3), and return the energies (replicas,) without their constant."""
        if len(self.partitions) == 1:
            return self._evaluate_partition(0, positions, forces)
        return np.sum(self._map_threads(self._evaluate_partition, positions, forces), axis=0)

    def run_steps(self, batch: StepBatch) -> tuple[int, bool]:
        """Return the number of completed steps, and whether all were stable."""
        return self._map_threads(self._integrate_partition, batch)[0]

    def _evaluate_partition(
        self, thread: int, positions: np.ndarray, forces: np.ndarray
    ) -> np.ndarray:
        arguments = self._arguments[thread]
        while not steps.evaluate(*arguments, self.partitions[thread], positions, forces):
            self._rebuild_neighbor_list(thread, positions)
        return self.partitions[thread].energies

    def _integrate_partition(self, thread: int, batch: StepBatch) -> tuple[int, bool]:
        arguments, step = self._arguments[thread], 0
        while True:
            step, is_stable = steps.integrate(*arguments, self.partitions[thread], batch, step)
            is_aborted = self._barrier[-1, 0]
            if not is_stable or step == len(batch.frame_indices) or is_aborted:
                return step, is_stable
            self._rebuild_neighbor_list(thread, batch.positions)

    def _rebuild_neighbor_list(self, thread: int, positions: np.ndarray) -> None:
        partition = self.partitions[thread]
        max_radius = np.inf if self._cell is None else compute_widths(self._cell).min() / 2
        skin = float(min(_SKIN, max_radius - self._cutoff))
        neighbors = self._searches[thread](positions, self._cell, self._cutoff + skin)
        # Unlike NaN, an infinite reference makes the list stale once the position is finite again.
        partition.reference_positions[:] = np.where(np.isnan(positions), np.inf, positions)
        pairs, geometry = partition.pairs, partition.pair_geometry
        if len(neighbors) > len(pairs):
            pairs, geometry = _allocate_pair_buffers(len(neighbors) * 9 // 8)
        self.partitions[thread] = partition._replace(
            neighbor_list=neighbors, half_skin=skin / 2, pairs=pairs, pair_geometry=geometry
        )

    def _map_threads(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Return `function(thread, *arguments)` for all partitions, which run concurrently."""
        if len(self.partitions) == 1:
            return [function(0, *arguments)]

        def run_partition(thread: int) -> Any:
            try:
                return function(thread, *arguments)
            except BaseException:
                abort_barrier(self._barrier)
                raise

        self._barrier[:] = 0
        # A persistent pool would have no threads in a forked process.
        with ThreadPoolExecutor(len(self.partitions) - 1) as pool:
            try:
                futures = [pool.submit(run_partition, n) for n in range(1, len(self.partitions))]
                return [function(0, *arguments), *(future.result() for future in futures)]
            finally:
                abort_barrier(self._barrier)


def _allocate_pair_buffers(capacity: int) -> tuple[np.ndarray, np.ndarray]:
    return np.empty((capacity, 3), np.int32), np.empty((capacity, 6))


def _select_terms(prior: PackedPrior, start: int, stop: int) -> PackedPrior:
    """Return the prior with only the terms that have a bead in `range(start, stop)`."""

    def select_rows(rows: np.ndarray, bead_count: int) -> np.ndarray:
        return rows[((start <= rows[:, :bead_count]) & (rows[:, :bead_count] < stop)).any(axis=1)]

    terms, charged_pairs = select_rows(prior.terms, 4), select_rows(prior.charged_pairs, 2)
    return prior._replace(terms=terms, charged_pairs=charged_pairs)
