"""The Triton backend: each force evaluation or Langevin step replays one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from cgplugin.cg.forcefield import ForceField
from cgplugin.engine.backend import Backend, broadcast_cells, check_cell
from cgplugin.engine.gpu.integrator import LangevinIntegrator
from cgplugin.engine.gpu.neighbors import NeighborList
from cgplugin.engine.gpu.network import NetworkForces, NetworkParameters
from cgplugin.engine.gpu.primitives import allocate_zeros
from cgplugin.engine.gpu.priors import PriorForces, PriorParameters
from cgplugin.engine.integration import IntegrationResult, LangevinState
from cgplugin.errors import InputError
from cgplugin.numerics.cells import compute_volume
from cgplugin.numerics.unwrap import pack_cell, unwrap_in_place

MAX_EVALUATION_ROW_COUNT = 2**17  # `evaluate` splits larger batches
_CACHED_WORKSPACE_COUNT = 2


class _Workspace:
    """The device buffers and CUDA graphs for a fixed number of replicas."""

    def __init__(self, backend: "TritonBackend", replica_count: int) -> None:
        shape = replica_count, backend.bead_count, 3
        self.positions = allocate_zeros(shape, backend.device, torch.float64)
        self.pairs = NeighborList(backend.force_field, self.positions)
        self.prior = PriorForces(backend.prior, self.positions)
        self.network = NetworkForces(backend.network, replica_count) if backend.network else None
        self.integrator = LangevinIntegrator(self.positions)
        self._graphs: dict[str, torch.cuda.CUDAGraph] = {}

    def set_cells(self, cells: np.ndarray | None) -> None:
        if self.pairs.set_cells(cells):
            self._graphs.clear()

    def grow_after_overflow(self) -> bool:
        if has_grown := self.pairs.grow_after_overflow():
            self._graphs.clear()
        return has_grown

    def compute_forces(self) -> None:
        self.pairs.update_pairs()
        partial_forces = self.prior.forces[:0]
        if self.network:
            self.network.compute_forces(self.pairs)
            partial_forces = self.network.partial_forces
        self.prior.compute_total_forces(self.pairs, partial_forces)

    def advance_step(self) -> None:
        self.compute_forces()
        self.integrator.advance_step(self.prior.forces)

    def sum_energies(self) -> torch.Tensor:
        parts = [self.prior.term_energies, self.prior.pair_energies]
        if self.network:
            parts.append(self.network.energies[: self.pairs.row_count].view_as(parts[1]))
        return torch.cat(parts, dim=1).sum(dim=1, dtype=torch.float64)

    def launch_graph(self, launch_kernels: Callable[[], None]) -> None:
        """Run a method of this object once, and capture it for later calls."""
        if graph := self._graphs.get(launch_kernels.__name__):
            graph.replay()
            return
        launch_kernels()  # this compiles the kernels, which is not allowed during a capture
        if self.positions.is_cuda:
            # Unlike `torch.cuda.graph`, this neither collects garbage nor empties torch's cache.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    launch_kernels()
                finally:
                    graph.capture_end()
            self._graphs[launch_kernels.__name__] = graph


class TritonBackend(Backend):
    """A force field on a CUDA device, or on the CPU under Triton's interpreter.

    Positions and velocities are float64, and forces are computed in float32. Results are bitwise
    reproducible on one GPU model and Triton version. An instance serves one thread at a time.
    """

    chunk_seconds = 2.0

    def __init__(self, force_field: ForceField, device: torch.device) -> None:
        super().__init__(force_field)
        self.device = device
        mapping, network = force_field.mapping, force_field.network
        self.prior = PriorParameters(force_field, device)
        self.network = NetworkParameters(network, mapping.type_indices, device) if network else None
        self._constant_energy = force_field.constant_energy
        self._constant_energy += len(mapping) * network.output_bias if network else 0.0
        self._workspaces: dict[int, _Workspace] = {}

    def evaluate(
        self, positions: np.ndarray, cells: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Implement `Backend.evaluate`."""
        positions = self.validate_positions(positions, 3).copy()
        cells = self._validate_cells(cells, len(positions))
        energies, forces = np.full(len(positions), self._constant_energy), np.empty_like(positions)
        if cells is not None:
            energies += self.force_field.pressure_offset * compute_volume(cells)
            if len(self._forest):
                unwrap_in_place(positions, pack_cell(cells), self._forest)
        batch_size = max(1, MAX_EVALUATION_ROW_COUNT // positions.shape[1])
        for start in range(0, len(positions), batch_size):
            batch = slice(start, start + batch_size)
            with self._use_workspace(len(positions[batch])) as workspace:
                workspace.set_cells(None if cells is None else cells[batch])
                workspace.positions.copy_(torch.from_numpy(positions[batch]))
                workspace.launch_graph(workspace.compute_forces)
                while workspace.grow_after_overflow():
                    workspace.launch_graph(workspace.compute_forces)
                energies[batch] += workspace.sum_energies().cpu().numpy()
                forces[batch] = workspace.prior.forces.cpu().numpy()
        energies[~np.isfinite(positions).all(axis=(1, 2))] = np.nan
        return energies, forces

    def integrate(
        self, state: LangevinState, step_count: int, save_steps: Sequence[int] | np.ndarray = ()
    ) -> IntegrationResult:
        """Implement `Backend.integrate`, with noise from `state.seed` and `state.step`."""
        replica_count = len(self.validate_positions(state.positions, 3))
        steps = range(state.step + 1, state.step + step_count + 1)
        saved_steps = sorted({step for step in map(int, save_steps) if step in steps})
        frame_indices = {step: index for index, step in enumerate(saved_steps)}
        with self._use_workspace(replica_count) as workspace:
            workspace.set_cells(self._validate_cells(None, replica_count))
            frames = workspace.positions.new_empty((len(saved_steps), *state.positions.shape))
            while True:
                workspace.integrator.upload_state(state)
                for step in steps:
                    workspace.launch_graph(workspace.advance_step)
                    if step in frame_indices:
                        frames[frame_indices[step]] = workspace.positions
                    # Checking after the first step avoids a whole interval on an undersized list.
                    if step in (steps[0], steps[-1]) and workspace.grow_after_overflow():
                        break
                else:
                    break
            if failure := workspace.integrator.download_state(state):
                frames = frames[: np.searchsorted(saved_steps, failure.step)]
            return IntegrationResult(frames.cpu().numpy(), failure)

    def _validate_cells(self, cells: np.ndarray | None, frame_count: int) -> np.ndarray | None:
        if (cells := self.force_field.cell if cells is None else cells) is None:
            return None
        frame_cells = broadcast_cells(np.asarray(cells, float), frame_count)
        check_cell(self.force_field, cells)
        return frame_cells

    @contextmanager
    def _use_workspace(self, replica_count: int) -> Iterator[_Workspace]:
        """Select the device, and yield the workspace. One that raises an error is discarded."""
        workspace = self._workspaces.pop(replica_count, None)
        if len(self._workspaces) >= _CACHED_WORKSPACE_COUNT:
            del self._workspaces[next(iter(self._workspaces))]  # the least recently used
        try:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                workspace = workspace or _Workspace(self, replica_count)
                yield workspace
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{replica_count:,} replicas of {self.bead_count:,} beads do not fit "
                f"in the memory of {self.device}; set fewer `replicas`"
            ) from error
        self._workspaces[replica_count] = workspace
