"""Langevin NVT dynamics of many replicas at once."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.forcefield import ForceField
from cgplugin.dynamics.scheduling import ClusterIntegrator
from cgplugin.engine import create_backend
from cgplugin.engine.integration import Instability, IntegrationResult, LangevinState
from cgplugin.errors import InputError, UnstableError
from cgplugin.numerics.cells import check_cutoff, invert_cell
from cgplugin.units import ACCELERATION, PICOSECOND, compute_thermal_energy, format_time

FRICTION = 1 / PICOSECOND
_SPEED_LIMIT = 12.0  # in thermal standard deviations, which a stable run never reaches
_MAX_CHUNK_SIZE = 4_000_000  # coordinates in the frames of one chunk


class Replicas:
    """Independent copies of a system, which start at `positions` (replicas, beads, 3) in Å.

    Each has a separate random generator, so its trajectory depends only on `seed` and its index.
    Times are in fs and `friction` is in 1/fs. `temperature` is in K, as one value or one per
    replica. The replicas run on `threads`, on a `device`, or on the Dask cluster of `scheduler`.
    """

    def __init__(
        self,
        force_field: ForceField,
        positions: np.ndarray,
        *,
        timestep: float | None = None,
        friction: float = FRICTION,
        temperature: float | np.ndarray | None = None,
        seed: int = 0,
        threads: int | None = None,
        device: str = "cpu",
        scheduler: str | None = None,
    ) -> None:
        self.mapping, self.cell = force_field.mapping, force_field.cell
        self.timestep = float(force_field.timestep if timestep is None else timestep)
        check_timestep(self.timestep)
        if not 0 <= friction < np.inf:
            raise InputError(
                f"`friction` must be finite and zero or more; got {friction * PICOSECOND:g}/ps"
            )
        if self.cell is not None:
            check_cutoff(self.cell, force_field.cutoff)
        if scheduler and device != "cpu":
            raise InputError(
                f"a cluster's workers run on their CPUs, but `device` is {device!r}; "
                "pass either `scheduler` or `device`"
            )
        self._backend = backend = create_backend(force_field, device, threads)
        positions = backend.unwrap_molecules(backend.validate_positions(positions, 3), self.cell)
        backend.check_replica_memory(len(positions))
        self._integrator = ClusterIntegrator(force_field, scheduler) if scheduler else backend

        temperature = force_field.temperature if temperature is None else temperature
        temperatures = np.broadcast_to(temperature, len(positions))
        self._kts = np.array([compute_thermal_energy(value) for value in temperatures])
        inverse_masses = ACCELERATION / self.mapping.masses
        speeds = np.sqrt(self._kts[:, None] * inverse_masses)
        generators = np.random.default_rng(seed).spawn(len(positions))
        noise = np.array([rng.standard_normal(positions.shape[1:]) for rng in generators])
        # Both arrays are updated in place. Velocities are in Å/fs, and half a step behind.
        self.positions, self.velocities = positions.copy(), noise * speeds[..., None]
        damping = float(np.exp(-friction * self.timestep))
        dt_over_mass = np.broadcast_to(self.timestep * inverse_masses, speeds.shape)
        noise_scales = np.sqrt(1 - damping**2) * speeds
        coefficients = np.stack([dt_over_mass, noise_scales, _SPEED_LIMIT * speeds], axis=-1)
        self._state = LangevinState(
            self.positions, self.velocities, coefficients, self.timestep, damping, seed, generators
        )

    @property
    def step(self) -> int:
        """The number of steps that have been taken."""
        return self._state.step

    def run(self, time: float, save_every: float) -> Iterator[np.ndarray]:
        """Advance to the total `time`, and yield float32 frames (frames, replicas, beads, 3) in Å.

        A chunk is yielded about once a second, and may be empty. Frame k is taken at the step
        nearest to k × `save_every`. If a replica becomes numerically unstable, the earlier frames
        are yielded before `UnstableError` is raised.
        """
        interval = compute_steps_per_frame(save_every, self.timestep)
        last_step, chunk_steps = round(time / self.timestep), 1
        max_chunk_steps = int(interval * max(1, _MAX_CHUNK_SIZE // self.positions.size))
        with self._integrator.open_workers(len(self.positions)):
            while self.step < last_step:
                start_time, stop = perf_counter(), min(self.step + chunk_steps, last_step)
                frame_numbers = np.arange(int(self.step / interval), int(stop / interval) + 2)
                save_steps = np.rint(frame_numbers * interval).astype(int)
                save_steps = save_steps[(save_steps > self.step) & (save_steps <= stop)]
                frames, failure = self._advance_to(stop, save_steps)
                growth = min(8.0, self._integrator.chunk_seconds / (perf_counter() - start_time))
                chunk_steps = int(np.clip(chunk_steps * growth, 1, max_chunk_steps))
                yield self._center_frames(frames)
                if failure:
                    raise UnstableError(self._format_failure(failure))

    def sample(self, time: float, save_every: float) -> np.ndarray:
        """Return all frames of `run` as one array (frames, replicas, beads, 3)."""
        return np.concatenate(list(self.run(time, save_every)))

    def create_checkpoint(self) -> modelfile.FileContents:
        """Return a copy of the state between two chunks."""
        generator_states = [rng.bit_generator.state for rng in self._state.generators]
        manifest = {"step": self.step, "streams": generator_states}
        arrays = {"positions": self.positions.copy(), "velocities": self.velocities.copy()}
        return modelfile.FileContents("run checkpoint", manifest, arrays)

    def restore_checkpoint(self, checkpoint: modelfile.FileContents) -> None:
        """Continue from the result of `create_checkpoint`."""
        self._state.step = checkpoint.manifest["step"]
        self.positions[:] = checkpoint.arrays["positions"]
        self.velocities[:] = checkpoint.arrays["velocities"]
        for rng, state in zip(self._state.generators, checkpoint.manifest["streams"], strict=True):
            rng.bit_generator.state = state

    def _advance_to(self, stop: int, save_steps: np.ndarray) -> IntegrationResult:
        return self._integrator.integrate(self._state, stop - self.step, save_steps)

    def _center_frames(self, frames: np.ndarray) -> np.ndarray:
        """Subtract the center of mass, whose diffusion would exhaust the precision of float32.

        In a periodic cell, each molecule stays unwrapped and has its center inside the cell.
        """
        if self.cell is not None:
            fractions = self.mapping.compute_molecule_centers(frames) @ invert_cell(self.cell)
            return (frames - np.floor(fractions) @ self.cell).astype(np.float32)
        masses = self.mapping.masses
        centers = np.einsum("b,frbx->frx", masses / masses.sum(), frames)
        return (frames - centers[:, :, None]).astype(np.float32)

    def _format_failure(self, failure: Instability) -> str:
        beads = ", ".join(self.mapping.format_bead(bead) for bead in failure.beads[:6])
        return (
            f"replica {failure.replica} became numerically unstable at step {failure.step} "
            f"({format_time(failure.step * self.timestep)}), at bead {beads}; "
            f"use a time step shorter than {self.timestep:g} fs"
        )


def check_timestep(timestep: float) -> None:
    """Raise `InputError` unless `timestep`, in fs, is positive and finite."""
    if not 0 < timestep < np.inf:
        raise InputError(f"`timestep` must be positive and finite; got {timestep:g} fs")


def compute_steps_per_frame(save_every: float, timestep: float) -> float:
    """Return `save_every` / `timestep`, both in fs. Raise `InputError` if that is below 1."""
    check_timestep(timestep)
    if save_every < timestep:
        raise InputError(
            f"frames every {format_time(save_every)} are closer than the time step of "
            f"{format_time(timestep)}; increase `save_every`"
        )
    return save_every / timestep
