"""The state of Langevin dynamics, and its integration in independent blocks of replicas."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_NOISE_BUFFER_SIZE = 400_000  # the number of random values that are drawn at a time


@dataclass
class LangevinState:
    """The dynamical state of a batch of replicas, and the constants of its integration.

    A backend draws its noise either from `generators`, or from `seed` and `step`.
    """

    positions: np.ndarray  # (replicas, beads, 3) in Å, with unwrapped molecules
    velocities: np.ndarray  # (replicas, beads, 3) in Å/fs, half a step behind the positions
    # (replicas, beads, 3): the velocity change per unit force, the standard deviation of the
    # noise, and the speed limit. The last two carry each replica's temperature.
    coefficients: np.ndarray
    timestep: float  # fs
    damping: float  # exp(−friction × timestep)
    seed: int
    generators: list[np.random.Generator]  # one per replica
    step: int = 0


@dataclass(frozen=True, order=True)
class Instability:
    """The first step that exceeded the speed limit, its first such replica, and the beads there."""

    step: int
    replica: int
    beads: tuple[int, ...]


class IntegrationResult(NamedTuple):
    """The frames (frames, replicas, beads, 3) in Å that precede any failure, and that failure."""

    frames: np.ndarray
    failure: Instability | None


class StepBatch(NamedTuple):
    """The arguments of consecutive steps. A row is one bead of one replica."""

    positions: np.ndarray  # (rows, 3), updated in place
    velocities: np.ndarray  # (rows, 3), updated in place
    coefficients: np.ndarray  # (rows, 3)
    timestep: float
    damping: float
    noise: np.ndarray  # (replicas, at least steps, beads, 3), standard normal
    frame_indices: np.ndarray  # (steps,): the frame that is saved after each step, or -1
    frames: np.ndarray  # (frames, rows, 3)


BlockResult = tuple[LangevinState, IntegrationResult]


def locate_instability(step: int, velocities: np.ndarray, coefficients: np.ndarray) -> Instability:
    """Return the first replica and its beads whose `velocities` exceed the limit after `step`."""
    is_unstable = ~(np.abs(velocities).max(2) < coefficients[..., 2])
    replica = int(is_unstable.any(1).argmax())
    return Instability(step, replica, tuple(np.flatnonzero(is_unstable[replica]).tolist()))


def integrate_blocks(
    state: LangevinState,
    block_count: int,
    advance_blocks: Callable[[list[LangevinState]], Iterable[BlockResult]],
) -> IntegrationResult:
    """Split `state` evenly by replica, call `advance_blocks`, and merge its results into `state`.

    `advance_blocks` returns the final state of each block, in order, and must not modify the
    positions or velocities that it receives.
    """
    edges = [len(state.positions) * index // block_count for index in range(block_count + 1)]
    blocks = [
        replace(
            state,
            positions=state.positions[start:stop],
            velocities=state.velocities[start:stop],
            coefficients=state.coefficients[start:stop],
            generators=state.generators[start:stop],
        )
        for start, stop in pairwise(edges)
    ]
    advanced, results = zip(*advance_blocks(blocks), strict=True)
    failures = [
        replace(result.failure, replica=start + result.failure.replica)
        for start, result in zip(edges, results, strict=False)
        if result.failure
    ]
    if not failures:
        np.concatenate([block.positions for block in advanced], out=state.positions)
        np.concatenate([block.velocities for block in advanced], out=state.velocities)
        state.generators = [generator for block in advanced for generator in block.generators]
        state.step = advanced[0].step
    frame_count = min(len(result.frames) for result in results)
    frames = np.concatenate([result.frames[:frame_count] for result in results], axis=1)
    return IntegrationResult(frames, min(failures, default=None))


def advance_block(
    run_steps: Callable[[StepBatch], tuple[int, bool]],
    block: LangevinState,
    step_count: int,
    save_steps: Sequence[int] | np.ndarray,
    min_batch_steps: int = 1,
) -> BlockResult:
    """Integrate a copy of `block`, with noise from its generators.

    `run_steps` receives `min_batch_steps` or more steps at a time. It returns the number of steps
    that stayed below the speed limit, and whether all did.
    """
    # The copies also prevent false sharing of cache lines between the threads of adjacent blocks.
    block = replace(block, positions=block.positions.copy(), velocities=block.velocities.copy())
    shape, save_steps = block.positions.shape, np.asarray(save_steps, int)
    rows = [x.reshape(-1, 3) for x in (block.positions, block.velocities, block.coefficients)]
    stride = min(step_count, max(min_batch_steps, _NOISE_BUFFER_SIZE // block.positions.size))
    noise = np.empty((shape[0], stride, *shape[1:]), np.float32)
    frames = np.empty((len(save_steps), *rows[0].shape))
    last_step, failure = block.step + step_count, None
    while block.step < last_step and not failure:
        batch_steps = min(stride, last_step - block.step)
        for generator, replica_noise in zip(block.generators, noise, strict=True):
            generator.standard_normal(dtype=np.float32, out=replica_noise[:batch_steps])
        saved = np.flatnonzero((save_steps > block.step) & (save_steps <= block.step + batch_steps))
        frame_indices = np.full(batch_steps, -1)
        frame_indices[save_steps[saved] - block.step - 1] = saved
        arguments = *rows, block.timestep, block.damping, noise, frame_indices, frames
        completed_steps, is_stable = run_steps(StepBatch._make(arguments))
        block.step += completed_steps
        if not is_stable:
            failure = locate_instability(block.step + 1, block.velocities, block.coefficients)
    frame_count = np.searchsorted(save_steps, block.step, side="right")
    return block, IntegrationResult(frames[:frame_count].reshape(-1, *shape), failure)
