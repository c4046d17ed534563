"""The entry points of the kernels: one evaluation, or many steps of Langevin dynamics."""

import numpy as np

from cgplugin.engine.cpu.network import add_network
from cgplugin.engine.cpu.packing import Activations, PackedNetwork, PackedPrior, ThreadPartition
from cgplugin.engine.cpu.pairs import (
    accumulate_pair_forces,
    add_nonbonded,
    is_neighbor_list_stale,
    remove_distant_pairs,
    select_pairs,
)
from cgplugin.engine.cpu.prior import add_prior
from cgplugin.engine.integration import StepBatch
from cgplugin.jit.barrier import wait_at_barrier
from cgplugin.jit.compiler import entry_point, kernel
from cgplugin.numerics.vector3 import add_outer_product, load_row


@kernel
def _compute_forces(
    prior: PackedPrior,
    network: PackedNetwork,
    buffers: Activations,
    partition: ThreadPartition,
    positions: np.ndarray,
) -> None:
    forces = partition.forces
    for row in range(len(forces)):
        forces[row, 0] = forces[row, 1] = forces[row, 2] = 0.0
    add_prior(prior, partition, positions)
    if partition.computes_energy and partition.is_periodic:  # unwrapped molecules need no images
        for row in range(partition.row_start, min(partition.row_stop, len(positions))):
            add_outer_product(
                partition.virial, load_row(positions, row), load_row(forces, row), 1.0
            )
    pair_count = select_pairs(partition, max(network.cutoff, prior.cutoff), positions)
    add_nonbonded(prior, partition, pair_count, network.bead_count)
    if len(network.filters):
        if prior.cutoff > network.cutoff:
            pair_count = remove_distant_pairs(partition, pair_count, network.cutoff)
        add_network(network, buffers, partition, pair_count)
    accumulate_pair_forces(partition, pair_count)


@entry_point
def evaluate(
    prior: PackedPrior,
    network: PackedNetwork,
    buffers: Activations,
    partition: ThreadPartition,
    positions: np.ndarray,
    forces: np.ndarray,
) -> bool:
    """Write the partition's energies, virial and rows of `forces` (rows, 3), and return True.

    Return False, and compute nothing, if its neighbor list is stale.
    """
    if is_neighbor_list_stale(partition, positions):
        return False
    partition.energies[:] = 0.0
    partition.virial[:] = 0.0
    _compute_forces(prior, network, buffers, partition, positions)
    for row in range(partition.row_start, min(partition.row_stop, len(positions))):
        for axis in range(3):
            forces[row, axis] = partition.forces[row, axis]
        if not np.isfinite(positions[row, 0] + positions[row, 1] + positions[row, 2]):
            partition.energies[row // network.bead_count] = np.nan  # such a bead is in no pair
    return True


@entry_point
def integrate(
    prior: PackedPrior,
    network: PackedNetwork,
    buffers: Activations,
    partition: ThreadPartition,
    batch: StepBatch,
    first_step: int,
) -> tuple[int, bool]:
    """Take BAOAB steps, with the velocities half a step behind as in OpenMM's middle scheme.

    The steps run from `first_step` until the batch ends, the neighbor list is stale, or a velocity
    exceeds the speed limit. Return the step that was reached, and whether the limit was respected.
    """
    positions, velocities, coefficients, timestep, damping, noise, frame_indices, frames = batch
    bead_count, forces = network.bead_count, partition.forces
    row_start, row_stop = partition.row_start, min(partition.row_stop, len(positions))
    for step in range(first_step, len(frame_indices)):
        if is_neighbor_list_stale(partition, positions):
            return step, True
        _compute_forces(prior, network, buffers, partition, positions)
        wait_at_barrier(partition.barrier, partition.thread_index)
        for replica in range(len(noise)):
            step_noise, offset = noise[replica, step], replica * bead_count
            for index in range(max(row_start, offset), min(row_stop, offset + bead_count)):
                row, bead = np.uintp(index), np.uintp(index - offset)
                dt_over_mass, noise_scale = coefficients[row, 0], coefficients[row, 1]
                for axis in range(3):
                    accelerated = velocities[row, axis] + dt_over_mass * forces[row, axis]
                    velocity = damping * accelerated + noise_scale * step_noise[bead, axis]
                    positions[row, axis] += 0.5 * timestep * (accelerated + velocity)
                    velocities[row, axis] = velocity
        wait_at_barrier(partition.barrier, partition.thread_index)
        is_stable = True
        for index in range(len(positions)):
            v, limit = velocities[index], coefficients[index, 2]
            is_stable &= (abs(v[0]) < limit) & (abs(v[1]) < limit) & (abs(v[2]) < limit)
        if not is_stable:
            return step, False
        if frame_indices[step] >= 0:
            for index in range(row_start, row_stop):
                for axis in range(3):
                    frames[frame_indices[step], index, axis] = positions[index, axis]
    return len(frame_indices), True
