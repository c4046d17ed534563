"""The torch backend, whose Langevin steps need no synchronization with the host.

Every shape is fixed, so on a GPU one step is captured as a CUDA graph and then replayed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cgplugin.cg.forcefield import ForceField, Network
from cgplugin.cg.model import Energy, NetworkEnergy, compute_energies_and_forces
from cgplugin.cg.torch_pairs import find_nearest_pairs, find_pairs_within_cutoff
from cgplugin.engine.backend import Backend, broadcast_cells, check_cell
from cgplugin.engine.integration import (
    IntegrationResult,
    LangevinState,
    StepBatch,
    advance_block,
    integrate_blocks,
)
from cgplugin.nn.packing import tabulate_filters
from cgplugin.nn.schnet import SchNet
from cgplugin.runtime.memory import check_memory

_MIN_STEPS_PER_SYNC = 100
_MAX_EVALUATION_PAIR_COUNT = 2_000_000  # `evaluate` splits batches that search more pairs
_PAIR_CAPACITY_FACTOR = 1.2  # relative to the largest pair count of any replica so far
_SEARCH_BYTES = 60  # per pair of beads in a replica
_PAIR_BYTES, _BEAD_BYTES = 16, 24  # per feature and interaction, saved for the backward pass


class TorchBackend(Backend):
    """A force field on a torch device. The network runs in float32, and the rest in float64.

    The noise is drawn on the host, so a seeded run follows the CPU backend's trajectory up to
    rounding. An instance serves one thread at a time.
    """

    chunk_seconds = 2.0

    def __init__(self, force_field: ForceField, device: torch.device) -> None:
        super().__init__(force_field)
        self.device, self._energy = device, Energy(force_field)
        for module in list(self._energy.modules()):
            if isinstance(module, NetworkEnergy) and force_field.network:
                module.representation = _TabulatedSchNet(module.representation, force_field.network)
                module.float()
        self._energy.to(device)
        self._integrator: _Integrator | None = None

    def evaluate(
        self, positions: np.ndarray, cells: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Implement `Backend.evaluate`."""
        positions = self.validate_positions(positions, 3)
        if (cells := self.force_field.cell if cells is None else cells) is not None:
            cells = broadcast_cells(cells, len(positions))
            check_cell(self.force_field, cells)
        energies, forces = np.empty(len(positions)), np.empty_like(positions)
        batch_size = max(1, _MAX_EVALUATION_PAIR_COUNT // self.bead_count**2)
        for start in range(0, len(positions), batch_size):
            batch = slice(start, start + batch_size)
            x = self.upload_array(positions[batch])
            cell = None if cells is None else self.upload_array(cells[batch])
            cutoff = self.force_field.cutoff
            pairs = find_pairs_within_cutoff(x, cell, cutoff) if cutoff else None
            results = self.evaluate_tensors(x, cell, pairs)
            energies[batch], forces[batch] = (result.cpu().numpy() for result in results)
        energies[~np.isfinite(positions).all(axis=(1, 2))] = np.nan
        return energies, forces

    def integrate(
        self, state: LangevinState, step_count: int, save_steps: Sequence[int] | np.ndarray = ()
    ) -> IntegrationResult:
        """Implement `Backend.integrate`, with all replicas in one block."""
        if not self._integrator or self._integrator.replica_count != len(state.positions):
            self._integrator = _Integrator(self, len(state.positions))
        run_steps, arguments = self._integrator.run_steps, (step_count, save_steps)
        return integrate_blocks(
            state,
            1,
            lambda blocks: [advance_block(run_steps, blocks[0], *arguments, _MIN_STEPS_PER_SYNC)],
        )

    def check_replica_memory(self, replica_count: int, pair_capacity: int = 0) -> None:
        """Implement `Backend.check_replica_memory`, for `pair_capacity` pairs per replica."""
        network, bead_count = self.force_field.network, self.bead_count
        width = network.architecture.features * network.architecture.interactions if network else 0
        replica_bytes = width * (_PAIR_BYTES * pair_capacity + _BEAD_BYTES * bead_count)
        replica_bytes += _SEARCH_BYTES * bead_count**2 // 2 * bool(self.force_field.cutoff)
        is_cuda = self.device.type == "cuda"
        check_memory(
            replica_count * replica_bytes,
            f"{replica_count:,} replicas of {bead_count:,} beads on {self.device}",
            "set fewer `replicas`, or use `device='cpu'`",
            torch.cuda.get_device_properties(self.device).total_memory if is_cuda else None,
        )

    def upload_array(self, array: np.ndarray) -> Tensor:
        """Return a float64 copy of `array` on the device."""
        return torch.from_numpy(np.array(array, float)).to(self.device)

    def evaluate_tensors(
        self, positions: Tensor, cells: Tensor | None, pairs: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return energies and forces on the device. `pairs` must include all within the cutoff."""
        return compute_energies_and_forces(lambda x: self._energy(x, cells, pairs), positions)


class _Integrator:
    """The device buffers and the CUDA graph for a fixed number of replicas."""

    def __init__(self, backend: TorchBackend, replica_count: int) -> None:
        self._backend, self.replica_count, self.pair_capacity = backend, replica_count, 0
        device, cell = backend.device, backend.force_field.cell
        shape = replica_count, backend.bead_count, 3
        self._cells = None if cell is None else backend.upload_array(cell).expand(shape[0], 3, 3)
        self._search_cells = None if self._cells is None else self._cells.float()
        self.state = torch.zeros((3, *shape), dtype=torch.float64, device=device)
        self._noise = torch.zeros(shape, device=device)
        self._constants = torch.zeros(2, dtype=torch.float64, device=device)
        self._completed_steps = torch.zeros((), dtype=torch.int64, device=device)
        self._is_stable, self._has_overflowed = torch.zeros(2, dtype=torch.bool, device=device)
        self._launch_step: Callable[[], None] | None = None

    def advance_step(self) -> None:
        """Take one step of `cpu.steps.integrate`. After an instability, the state is frozen."""
        (positions, velocities, coefficients), (timestep, damping) = self.state, self._constants
        pairs, cutoff = None, self._backend.force_field.cutoff
        if self.pair_capacity:
            pairs, radii = find_nearest_pairs(
                positions.float(), self._search_cells, self.pair_capacity
            )
            self._has_overflowed |= self._is_stable & (radii < cutoff).any()
        forces = self._backend.evaluate_tensors(positions, self._cells, pairs)[1]
        dt_over_mass, noise_scale, speed_limit = coefficients.split(1, dim=-1)
        accelerated = velocities + dt_over_mass * forces
        thermostatted = damping * accelerated + noise_scale * self._noise
        displacements = 0.5 * timestep * (accelerated + thermostatted)
        positions += torch.where(self._is_stable, displacements, 0.0)
        velocities.copy_(torch.where(self._is_stable, thermostatted, velocities))
        self._is_stable &= (velocities.abs() < speed_limit).all()
        self._completed_steps += self._is_stable

    def run_steps(self, batch: StepBatch) -> tuple[int, bool]:
        """Return the number of completed steps, and whether all were stable."""
        arrays = batch.positions, batch.velocities, batch.coefficients
        initial_state = torch.from_numpy(np.stack(arrays)).view_as(self.state)
        noise = torch.from_numpy(batch.noise).to(self.state.device)
        self._constants.copy_(torch.tensor([batch.timestep, batch.damping], dtype=torch.float64))
        while True:
            self._launch_step = self._launch_step or self._grow_pair_capacity(initial_state)
            self._reset_state(initial_state)
            frames = []
            for step, frame_index in enumerate(batch.frame_indices.tolist()):
                self._noise.copy_(noise[:, step])
                self._launch_step()
                if frame_index >= 0:
                    frames.append(self.state[0].clone())
            if not self._has_overflowed:  # the first synchronization with the host
                break
            self._launch_step = None  # pairs were missed, so the steps are repeated
        batch.positions[:], batch.velocities[:] = self.state[:2].flatten(1, 2).cpu().numpy()
        if frames:
            saved = batch.frame_indices[batch.frame_indices >= 0]
            batch.frames[saved] = torch.stack(frames).flatten(1, 2).cpu().numpy()
        return int(self._completed_steps), bool(self._is_stable)

    def _reset_state(self, initial_state: Tensor) -> None:
        self.state.copy_(initial_state)
        self._completed_steps.zero_()
        self._is_stable.fill_(True)
        self._has_overflowed.fill_(False)

    def _grow_pair_capacity(self, initial_state: Tensor) -> Callable[[], None]:
        """Enlarge the pair list, and return the function that launches a step with it."""
        cutoff, bead_count = self._backend.force_field.cutoff, self._backend.bead_count
        self._reset_state(initial_state)
        if cutoff:
            pairs = find_pairs_within_cutoff(self.state[0].float(), self._search_cells, cutoff)
            pair_counts = torch.bincount(pairs[0] // bead_count, minlength=1)
            capacity = int(_PAIR_CAPACITY_FACTOR * max(int(pair_counts.max()), self.pair_capacity))
            self.pair_capacity = min(capacity + 32, bead_count * (bead_count - 1) // 2)
        self._backend.check_replica_memory(self.replica_count, self.pair_capacity)
        return self._capture_graph() if self.state.is_cuda else self.advance_step

    def _capture_graph(self) -> Callable[[], None]:
        device = self.state.device
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for _ in range(3):  # lazy initialization of CUDA libraries cannot be captured
                self.advance_step()
            with torch.cuda.graph(graph, stream=stream):
                self.advance_step()
        torch.cuda.current_stream(device).wait_stream(stream)
        return graph.replay


class _TabulatedSchNet(SchNet):
    """A trained SchNet with the CPU backend's spline tables in place of its filter networks."""

    tables: Tensor  # (interactions, 4 × intervals, features)

    def __init__(self, schnet: SchNet, network: Network) -> None:
        nn.Module.__init__(self)
        self.cutoff = schnet.cutoff
        self.embedding, self.interactions = schnet.embedding, schnet.interactions
        tables = torch.tensor(tabulate_filters(network.architecture, network.weights))
        self.register_buffer("tables", tables.flatten(1, 2).contiguous())

    def forward(self, types: Tensor, pairs: Tensor, distances: Tensor) -> Tensor:
        """Return features (N, F) for `distances` (P,). Pairs beyond the cutoff add nothing."""
        interval_count = self.tables.shape[1] // 4
        coordinates = distances.to(self.tables.dtype) * (interval_count / self.cutoff)
        intervals = coordinates.detach().long().clamp(0, interval_count - 1)
        t, mask = coordinates - intervals, (coordinates < interval_count).to(coordinates.dtype)
        powers = torch.stack([mask, mask * t, mask * t * t, mask * t * t * t], dim=1)
        rows = 4 * intervals[:, None] + torch.arange(4, device=intervals.device)
        x = self.embedding(types)
        for table, interaction in zip(self.tables, self.interactions, strict=True):
            # One kernel gathers the coefficients of a cubic and sums its terms.
            filters = nn.functional.embedding_bag(
                rows, table, mode="sum", per_sample_weights=powers
            )
            x = x + interaction(x, pairs, filters)
        return x
