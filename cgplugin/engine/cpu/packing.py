"""A force field in the kernels' memory layout, and their buffers.

A row is one bead of one replica.
"""

from typing import NamedTuple

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.prior import INTERVAL_COUNT
from cgplugin.jit.interaction import CHUNK_ROWS
from cgplugin.jit.simd import TILE_ROWS, allocate_aligned
from cgplugin.nn.packing import pack_embedding, pack_interactions, pack_panels, pad_to_lanes


class PackedPrior(NamedTuple):
    """All prior terms, with their spline tables in one array."""

    terms: np.ndarray  # (terms, 5): four beads, padded with -1, and the table index
    coefficients: np.ndarray  # (tables, INTERVAL_COUNT, 4)
    grids: np.ndarray  # (tables + 1, 3): lowest coordinate, inverse spacing, squared pair cutoff
    charged_pairs: np.ndarray  # (pairs, 3): two beads, and their unscreened energy at 1 Å
    inverse_debye_length: float
    cutoff: float  # Å, the largest of the non-bonded tables


class PackedNetwork(NamedTuple):
    """The fields of `PackedInteractions`, and a readout from F features through H hidden units."""

    cutoff: float
    filters: np.ndarray
    matrices: np.ndarray
    biases: np.ndarray
    readout: np.ndarray  # (H / LANES, F, LANES)
    readout_transpose: np.ndarray  # (F / LANES, H, LANES)
    readout_bias: np.ndarray  # (1, H)
    output_weights: np.ndarray  # (H,)
    bead_count: int


class Activations(NamedTuple):
    """The network's buffers. Those of CHUNK_ROWS rows are per thread, and the others are common."""

    embedded: np.ndarray  # (rows, F): the initial features
    features: np.ndarray  # (rows, F)
    sources: np.ndarray  # (L, rows, F)
    derivatives: np.ndarray  # (L, rows, F), of the activation function
    messages: np.ndarray  # (rows, F)
    hidden: np.ndarray  # (CHUNK_ROWS, F)
    readout: np.ndarray  # (CHUNK_ROWS, H)
    outputs: np.ndarray  # (CHUNK_ROWS,)


class ThreadPartition(NamedTuple):
    """One thread's rows, `row_start` to `row_stop`, with every pair that involves one of them.

    Pairs and terms across two partitions are computed by both, so the order of each row's sums
    does not depend on the number of threads.
    """

    row_start: int
    row_stop: int
    thread_index: int
    barrier: np.ndarray
    computes_energy: bool  # and the virial
    is_periodic: bool
    packed_cell: np.ndarray  # (6, 3)
    neighbor_list: np.ndarray  # (pairs, 3): two rows, and a table index or -1
    reference_positions: np.ndarray  # (beads, 3) of `neighbor_list`; empty if it has all pairs
    half_skin: float  # Å, the displacement that invalidates `neighbor_list`
    pairs: np.ndarray  # (pairs, 3): two rows, and the table index; later the filter interval
    pair_geometry: np.ndarray  # (pairs, 6): r (later t), 1 / r, dE/dr and the displacement vector
    forces: np.ndarray  # (rows, 3), complete only in this partition's rows
    energies: np.ndarray  # (replicas,): this partition's contribution
    virial: np.ndarray  # (3, 3): this partition's contribution to Σ r ⊗ F


def pack_prior(force_field: ForceField) -> PackedPrior:
    """Return the packed prior. The non-bonded tables come first, so they keep their indices."""
    rows, pairs = [np.empty((0, 5), int)], force_field.nonbonded
    coefficients, ranges = (list(pairs.coefficients), list(pairs.ranges)) if pairs else ([], [])
    for terms in force_field.prior.values():
        padding = np.full((len(terms), 4 - terms.beads.shape[1]), -1)
        rows.append(np.column_stack([terms.beads, padding, terms.table_indices + len(ranges)]))
        coefficients += list(terms.coefficients)
        ranges += list(terms.ranges)
    low, high = np.reshape(ranges, (-1, 2)).T
    cutoffs = np.zeros(len(low))
    if pairs:
        cutoffs[: len(pairs.ranges)] = pairs.cutoffs
    grids = np.column_stack([low, INTERVAL_COUNT / (high - low), cutoffs**2])
    coulomb, mapping = force_field.electrostatics, force_field.mapping
    return PackedPrior(
        np.vstack(rows).astype(np.int32, order="C"),
        np.reshape(coefficients, (-1, INTERVAL_COUNT, 4)),
        np.vstack([grids, np.zeros(3)]),
        np.column_stack(coulomb.build_pairs(mapping)).copy() if coulomb else np.empty((0, 3)),
        coulomb.compute_inverse_debye_length(force_field.temperature) if coulomb else 0.0,
        float(cutoffs.max(initial=0.0)),
    )


def pack_network(force_field: ForceField) -> PackedNetwork:
    """Return the packed network. Without a network, the arrays are empty but of the same types."""
    network = force_field.network
    if network is None:
        empty_arrays: list = [allocate_aligned((0,) * ndim) for ndim in (4, 5, 4, 3, 3, 2, 1)]
        return PackedNetwork._make([0.0, *empty_arrays, len(force_field.mapping)])
    weights = {name: array.astype(float) for name, array in network.weights.items()}
    interactions, feature_bias = pack_interactions(network.architecture, weights)
    readout = weights["readout.outnet.0.weight"]
    return PackedNetwork(
        float(network.architecture.cutoff),
        *interactions,
        pack_panels(readout.T),
        pack_panels(readout),
        pad_to_lanes([weights["readout.outnet.0.bias"] + readout @ feature_bias]),
        pad_to_lanes(weights["readout.outnet.1.weight"][0]),
        len(force_field.mapping),
    )


def allocate_activations(
    force_field: ForceField, network: PackedNetwork, replica_count: int, thread_count: int
) -> list[Activations]:
    """Return the buffers of each thread, with the row count rounded up to whole tiles."""
    layer_count, width = len(network.filters), network.filters.shape[-1]
    row_count = -(-replica_count * network.bead_count // TILE_ROWS) * TILE_ROWS
    embedded, features, messages = (allocate_aligned((row_count, width)) for _ in range(3))
    sources, derivatives = (allocate_aligned((layer_count, row_count, width)) for _ in range(2))
    if force_field.network:  # the first interaction's input depends only on the types
        features_by_type, sources_by_type = pack_embedding(force_field.network.weights)
        types = np.tile(force_field.mapping.type_indices, replica_count)
        embedded[: len(types)] = features_by_type[types]
        sources[0, : len(types)] = sources_by_type[types]
    return [
        Activations(
            *(embedded, features, sources, derivatives, messages),
            allocate_aligned((CHUNK_ROWS, width)),
            allocate_aligned((CHUNK_ROWS, len(network.output_weights))),
            np.zeros(CHUNK_ROWS),
        )
        for _ in range(thread_count)
    ]
