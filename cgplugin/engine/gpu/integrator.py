"""BAOAB Langevin steps with counter-based random numbers.

The noise is a function of the seed, replica, bead and step only, so a checkpoint needs no
generator state beyond the seed and the step.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from cgplugin.engine.gpu.primitives import get_tile_rows, kernel, load_vector
from cgplugin.engine.integration import Instability, LangevinState, locate_instability

_NO_FAILURE = np.iinfo(np.int64).max


@kernel
def _advance_rows(
    positions, velocities, forces, coefficients, constants, counters, row_count, bead_count,
    ROWS: tl.constexpr,
):  # fmt: skip
    rows, in_range = get_tile_rows(row_count, ROWS)
    timestep, damping = tl.load(constants), tl.load(constants + 1)
    key, step, failed_step = load_vector(counters)
    steps = step + tl.zeros((ROWS, 1), tl.int64)
    active = in_range & (steps <= failed_step)  # the state is frozen after an unstable step
    a, b, c, d = tl.philox(
        key, (rows % bead_count).to(tl.uint32), (rows // bead_count).to(tl.uint32),
        steps.to(tl.uint32), (steps >> 32).to(tl.uint32),
    )  # fmt: skip
    x, y = tl.pair_uniform_to_normal(tl.uint_to_uniform_float(a), tl.uint_to_uniform_float(b))
    z, _ = tl.pair_uniform_to_normal(tl.uint_to_uniform_float(c), tl.uint_to_uniform_float(d))
    noise = x, y, z
    dt_over_mass, noise_scale, speed_limit = load_vector(coefficients + 3 * rows)
    is_stable = in_range
    for axis in tl.static_range(3):
        offsets = 3 * rows + axis
        accelerated = tl.load(velocities + offsets) + dt_over_mass * tl.load(forces + offsets)
        velocity = damping * accelerated + noise_scale * noise[axis]
        position = tl.load(positions + offsets) + 0.5 * timestep * (accelerated + velocity)
        tl.store(positions + offsets, position, active)
        tl.store(velocities + offsets, velocity, active)
        is_stable &= tl.abs(velocity) < speed_limit
    # Concurrent writers all store this step, which leaves `active` unchanged in other programs.
    tl.store(counters + 2 + tl.zeros_like(rows), steps, active & ~is_stable)


class LangevinIntegrator:
    """Advances device positions (replicas, beads, 3) in place."""

    def __init__(self, positions: torch.Tensor) -> None:
        self._positions = positions
        self._velocities, self._coefficients = (torch.zeros_like(positions) for _ in range(2))
        self._constants = positions.new_zeros(2)  # the timestep and the damping
        # The random key, the number of the next step, and the first unstable step.
        self._counters = positions.new_zeros(3, dtype=torch.int64)

    def upload_state(self, state: LangevinState) -> None:
        """Copy the state to the device."""
        key = int(np.random.SeedSequence(state.seed).generate_state(1, np.uint64)[0] >> 1)
        self._counters.copy_(torch.tensor([key, state.step + 1, _NO_FAILURE]))
        self._constants.copy_(torch.tensor([state.timestep, state.damping], dtype=torch.float64))
        self._positions.copy_(torch.tensor(np.ascontiguousarray(state.positions)))
        self._velocities.copy_(torch.tensor(np.ascontiguousarray(state.velocities)))
        self._coefficients.copy_(torch.tensor(np.ascontiguousarray(state.coefficients)))

    def advance_step(self, forces: torch.Tensor) -> None:
        """Launch one step under `forces` in eV/Å. This does not synchronize."""
        replica_count, bead_count, _ = self._positions.shape
        _advance_rows[(triton.cdiv(replica_count * bead_count, 128),)](
            self._positions, self._velocities, forces, self._coefficients, self._constants,
            self._counters, replica_count * bead_count, bead_count, ROWS=128, num_warps=4,
        )  # fmt: skip
        self._counters[1].add_(1)

    def download_state(self, state: LangevinState) -> Instability | None:
        """Update `state` in place, or leave it unchanged and return the instability."""
        _, next_step, failed_step = self._counters.tolist()
        velocities = self._velocities.cpu().numpy()
        if failed_step != _NO_FAILURE:
            return locate_instability(failed_step, velocities, state.coefficients)
        state.positions[:], state.velocities[:] = self._positions.cpu().numpy(), velocities
        state.step = next_step - 1
        return None
