"""Pair kernels: selection from the Verlet list, the non-bonded prior, and forces from dE/dr."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from cgplugin.engine.cpu.packing import PackedPrior, ThreadPartition
from cgplugin.engine.cpu.prior import evaluate_spline
from cgplugin.jit.compiler import inlined, kernel
from cgplugin.numerics.cell_list import MASK_BIT_COUNT
from cgplugin.numerics.vector3 import (
    accumulate_force,
    add_outer_product,
    apply_minimum_image,
    compute_displacement,
    dot,
    load_lattice,
)


@kernel
def is_neighbor_list_stale(partition: ThreadPartition, positions: np.ndarray) -> bool:
    """Return whether a pair that is not in the neighbor list could be within the cutoff."""
    is_stale = False
    for bead, reference in enumerate(partition.reference_positions):
        current = positions[bead]
        shift = current[0] - reference[0], current[1] - reference[1], current[2] - reference[2]
        is_stale |= dot(shift, shift) > partition.half_skin * partition.half_skin
    return is_stale


@kernel
def select_pairs(partition: ThreadPartition, cutoff: float, positions: np.ndarray) -> int:
    """Copy the neighbors within `cutoff` to `pairs` and `pair_geometry`, and return their number.

    The distance tests are collected in a bit mask. A branch would be mispredicted, and a store
    whose address depends on each distance would stall all later loads.
    """
    neighbors, pairs, geometry = partition.neighbor_list, partition.pairs, partition.pair_geometry
    lattice, count = load_lattice(partition.packed_cell), np.uintp(0)
    for start in range(0, len(neighbors), MASK_BIT_COUNT):
        mask, first_slot = 0, count
        for offset in range(min(MASK_BIT_COUNT, len(neighbors) - start)):
            pair, row = neighbors[np.uintp(start + offset)], geometry[first_slot + np.uintp(offset)]
            vector = compute_displacement(positions, pair[0], pair[1])
            if partition.is_periodic:
                vector = apply_minimum_image(vector, lattice)
            row[3], row[4], row[5] = vector
            mask |= (1 if dot(vector, vector) < cutoff * cutoff else 0) << offset
        while mask:
            bit = np.uintp(trailing_zeros(mask))
            pair, row = neighbors[np.uintp(start) + bit], geometry[first_slot + bit]
            pairs[count, 0], pairs[count, 1], pairs[count, 2] = pair[0], pair[1], pair[2]
            geometry[count, 3], geometry[count, 4], geometry[count, 5] = row[3], row[4], row[5]
            mask &= mask - 1
            count += np.uintp(1)
    return np.intp(count)  # type: ignore[return-value]


@kernel
def add_nonbonded(
    prior: PackedPrior, partition: ThreadPartition, pair_count: int, bead_count: int
) -> None:
    """Compute the pairs' distances, and initialize their dE/dr with the non-bonded prior."""
    pairs, geometry, grids = partition.pairs, partition.pair_geometry, prior.grids
    for index in range(pair_count):
        row, table = geometry[index], pairs[index, 2]
        squared_distance = row[3] * row[3] + row[4] * row[4] + row[5] * row[5]
        row[0] = distance = np.sqrt(squared_distance)
        row[1], row[2] = 1 / max(distance, 1e-12), 0.0
        if squared_distance < grids[table, 2]:  # the index -1 selects a grid with a zero cutoff
            unsigned = np.uintp(table)
            energy, row[2] = evaluate_spline(
                prior.coefficients[unsigned], grids[unsigned], distance
            )
            if partition.computes_energy and pairs[index, 0] >= partition.row_start:
                partition.energies[pairs[index, 0] // bead_count] += energy


@kernel
def remove_distant_pairs(partition: ThreadPartition, pair_count: int, cutoff: float) -> int:
    """Accumulate the forces of pairs beyond `cutoff`, remove them, and return the number left."""
    pairs, geometry, kept_count = partition.pairs, partition.pair_geometry, 0
    for index in range(pair_count):
        if geometry[index, 0] < cutoff:
            pairs[kept_count, 0], pairs[kept_count, 1] = pairs[index, 0], pairs[index, 1]
            for column in range(6):
                geometry[kept_count, column] = geometry[index, column]
            kept_count += 1
        else:
            _accumulate_pair_force(partition, index)
    return kept_count


@kernel
def accumulate_pair_forces(partition: ThreadPartition, pair_count: int) -> None:
    """Add the forces and the virial that follow from dE/dr of the first `pair_count` pairs."""
    for index in range(pair_count):
        _accumulate_pair_force(partition, index)


@inlined
def _accumulate_pair_force(partition: ThreadPartition, index: int) -> None:
    pair, row = partition.pairs[np.uintp(index)], partition.pair_geometry[np.uintp(index)]
    vector, scale = (row[3], row[4], row[5]), row[2] * row[1]
    accumulate_force(partition.forces, pair[0], pair[1], vector, scale)
    if partition.computes_energy and partition.is_periodic and pair[0] >= partition.row_start:
        add_outer_product(partition.virial, vector, vector, -scale)
