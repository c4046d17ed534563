"""Energies, forces, stress and dynamics from the compiled kernels, distributed over threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.pair_search import build_pair_rules
from cgplugin.engine.backend import Backend, broadcast_cells
from cgplugin.engine.cpu.packing import pack_network, pack_prior
from cgplugin.engine.cpu.workspace import Workspace
from cgplugin.engine.integration import (
    BlockResult,
    IntegrationResult,
    LangevinState,
    advance_block,
    integrate_blocks,
)
from cgplugin.jit.interaction import CHUNK_ROWS
from cgplugin.numerics.cell_list import MAX_ALL_PAIRS_BEAD_COUNT
from cgplugin.numerics.cells import compute_volume

# The approximate work per thread, in microseconds, above which another thread is a gain: for one
# evaluation, which starts the threads, and for dynamics, where they only wait at barriers.
_THREAD_START_COST_US, _BARRIER_COST_US = 600, 100


class CPUBackend(Backend):
    """A force field on up to `threads` threads. Several threads may evaluate with one instance.

    Forces and trajectories do not depend on the number of threads or on the batch, bit for bit.
    """

    def __init__(self, force_field: ForceField, threads: int | None = None) -> None:
        super().__init__(force_field)
        self._requested_threads, self._local = threads, threading.local()
        self._is_small = self.bead_count <= MAX_ALL_PAIRS_BEAD_COUNT
        self._block_size = CHUNK_ROWS // self.bead_count if self._is_small else 1  # replicas
        rules = build_pair_rules(force_field.mapping, force_field.pair_table_indices)
        self._packed = pack_prior(force_field), pack_network(force_field), rules
        self._constant_energy = force_field.constant_energy
        if force_field.network:
            self._constant_energy += self.bead_count * force_field.network.output_bias
        self._evaluation_threads = self._count_replica_threads(_THREAD_START_COST_US, 1)
        self._map: Callable[..., Iterator[BlockResult]] = map

    def __reduce__(self) -> tuple[type, tuple[ForceField, int | None]]:
        """Copy and pickle without the workspaces, which are thread-local."""
        return type(self), (self.force_field, self._requested_threads)

    def evaluate(
        self, positions: np.ndarray, cells: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Implement `Backend.evaluate`."""
        positions = self.validate_positions(positions, 3)
        cells = None if cells is None else broadcast_cells(cells, len(positions))
        energies, forces = np.empty(len(positions)), np.empty_like(positions)
        block_size = self._block_size if cells is None else 1
        for start in range(0, len(positions), block_size):
            block, cell = slice(start, start + block_size), None if cells is None else cells[start]
            force_rows = forces[block].reshape(-1, 3)
            energies[block] = self._evaluate_block(positions[block], cell, force_rows)
        return energies, forces

    def evaluate_frame(
        self, positions: np.ndarray, cell: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]:
        """Implement `Backend.evaluate_frame`, without the overhead of a batch."""
        positions = self.validate_positions(positions, 2)
        forces = np.empty_like(positions)
        return float(self._evaluate_block(positions[None], cell, forces)[0]), forces

    def evaluate_with_stress(
        self, positions: np.ndarray, cell: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """Implement `Backend.evaluate_with_stress`."""
        energy, forces = self.evaluate_frame(positions, cell)
        workspace = self._get_workspace(1, self._evaluation_threads, True)
        virial = sum(partition.virial for partition in workspace.partitions)
        offset = self.force_field.pressure_offset * np.eye(3)
        return energy, forces, offset - virial / compute_volume(cell)

    @contextmanager
    def open_workers(self, replica_count: int) -> Iterator[None]:
        """Start a thread pool for `integrate`. Each of its threads keeps its workspaces."""
        with ThreadPoolExecutor(min(self._thread_count, replica_count)) as pool:
            self._map = pool.map
            try:
                yield
            finally:
                self._map = map

    def integrate(
        self, state: LangevinState, step_count: int, save_steps: Sequence[int] | np.ndarray = ()
    ) -> IntegrationResult:
        """Implement `Backend.integrate`, with equally many cache-sized blocks for every thread."""
        replica_count = len(state.positions)
        replica_threads = self._count_replica_threads(_BARRIER_COST_US, replica_count)

        def integrate_block(block: LangevinState) -> BlockResult:
            workspace = self._get_workspace(len(block.positions), replica_threads, False)
            workspace.set_cell(self.force_field.cell)
            return advance_block(workspace.run_steps, block, step_count, save_steps)

        blocks_per_thread = -(-replica_count // (self._block_size * self._thread_count))
        block_count = min(replica_count, blocks_per_thread * self._thread_count)
        return integrate_blocks(
            state, block_count, lambda blocks: self._map(integrate_block, blocks)
        )

    @cached_property
    def _thread_count(self) -> int:
        if self._requested_threads:
            return self._requested_threads
        from cgplugin.runtime.workers import count_cores  # joblib is slow to import

        return count_cores()

    def _count_replica_threads(self, cost_us: float, replica_count: int) -> int:
        """Return the number of threads that work on each of `replica_count` concurrent replicas."""
        layer_count, _, _, width = self._packed[1].filters.shape
        work_us = self.bead_count * (0.2 + layer_count * width * (width + 60) / 7000)
        if (useful_count := int(work_us / cost_us)) < 2 or self._is_small:
            return 1
        return min(useful_count, max(1, self._thread_count // replica_count), self.bead_count // 32)

    def _get_workspace(
        self, replica_count: int, thread_count: int, computes_energy: bool
    ) -> Workspace:
        """Return the calling thread's workspace, which is created on first use."""
        workspaces, key = vars(self._local), (replica_count, thread_count, computes_energy)
        if (name := f"{key}") not in workspaces:
            workspaces[name] = Workspace(self.force_field, self._packed, *key)
        return workspaces[name]

    def _evaluate_block(
        self, frames: np.ndarray, cell: np.ndarray | None, forces: np.ndarray
    ) -> np.ndarray:
        workspace = self._get_workspace(len(frames), self._evaluation_threads, True)
        cell, constant = self.force_field.cell if cell is None else cell, self._constant_energy
        workspace.set_cell(cell)
        if cell is not None:
            frames = self.unwrap_molecules(frames, cell)
            constant += self.force_field.pressure_offset * compute_volume(cell)
        return workspace.evaluate(frames.reshape(-1, 3), forces) + constant
