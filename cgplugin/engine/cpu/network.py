"""SchNet's energy and its analytic gradient, for a block of replicas or a part of one replica."""

from cgplugin.engine.cpu.packing import Activations, PackedNetwork, ThreadPartition
from cgplugin.jit import layers
from cgplugin.jit.barrier import wait_at_barrier
from cgplugin.jit.compiler import kernel
from cgplugin.jit.dense import apply_dense_layer
from cgplugin.jit.interaction import (
    BACKWARD,
    HIDDEN,
    IN2F,
    UPDATE,
    add_pair_derivatives,
    compute_messages,
    locate_intervals,
    update_features,
)


@kernel
def add_network(
    network: PackedNetwork, buffers: Activations, partition: ThreadPartition, pair_count: int
) -> None:
    """Add the network to the partition's energies, and to dE/dr of its first `pair_count` pairs."""
    pairs, geometry = partition.pairs[:pair_count], partition.pair_geometry[:pair_count]
    row_start, row_stop = partition.row_start, partition.row_stop
    inverse_spacing = network.filters.shape[1] / network.cutoff
    locate_intervals(pairs, geometry, inverse_spacing, network.filters.shape[1] - 1)
    layer_count, chunk_rows = len(network.filters), len(buffers.hidden)
    messages, zero_bias = buffers.messages, network.biases[0, UPDATE]
    layers.copy_array(buffers.features[row_start:row_stop], buffers.embedded[row_start:row_stop])
    for layer in range(layer_count):
        matrices, biases = network.matrices[layer], network.biases[layer]
        if layer:
            wait_at_barrier(partition.barrier, partition.thread_index)
        table, sources = network.filters[layer], buffers.sources[layer]
        compute_messages(table, pairs, geometry, sources, messages, row_start, row_stop)
        for start in range(row_start, row_stop, chunk_rows):
            stop = min(start + chunk_rows, row_stop)
            x, hidden = buffers.features[start:stop], buffers.hidden[: stop - start]
            derivatives = buffers.derivatives[layer][start:stop]
            update_features(matrices, biases, messages[start:stop], x, hidden, derivatives)
            if layer + 1 < layer_count:
                bias, matrix = network.biases[layer + 1, IN2F], network.matrices[layer + 1, IN2F]
                apply_dense_layer(buffers.sources[layer + 1][start:stop], bias, x, matrix)
            else:
                _apply_readout(network, buffers, partition, start, stop)

    # In the backward pass, `features` and `messages` hold the gradients of the features and the
    # sources, and the gradients of the messages overwrite `derivatives`.
    for layer in range(layer_count - 1, -1, -1):
        matrices, gradient = network.matrices[layer], buffers.derivatives[layer]
        for start in range(row_start, row_stop, chunk_rows):
            stop = min(start + chunk_rows, row_stop)
            x, hidden = buffers.features[start:stop], buffers.hidden[: stop - start]
            if layer + 1 < layer_count:
                transpose = network.matrices[layer + 1, IN2F + BACKWARD]
                apply_dense_layer(x, x, messages[start:stop], transpose)
            apply_dense_layer(hidden, zero_bias, x, matrices[UPDATE + BACKWARD])
            layers.multiply_array(hidden, gradient[start:stop])
            apply_dense_layer(gradient[start:stop], zero_bias, hidden, matrices[HIDDEN + BACKWARD])
        wait_at_barrier(partition.barrier, partition.thread_index)
        table, sources = network.filters[layer], buffers.sources[layer]
        add_pair_derivatives(table, pairs, geometry, sources, gradient, inverse_spacing)
        if layer:  # the convolution is symmetric, so it is also its transpose
            compute_messages(table, pairs, geometry, gradient, messages, row_start, row_stop)


@kernel
def _apply_readout(
    network: PackedNetwork, buffers: Activations, partition: ThreadPartition, start: int, stop: int
) -> None:
    """Add the energies of rows `start` to `stop`, and replace their features by the gradient."""
    x, readout = buffers.features[start:stop], buffers.readout[: stop - start]
    apply_dense_layer(readout, network.readout_bias, x, network.readout)
    layers.apply_silu_readout(readout, network.output_weights, buffers.outputs)
    apply_dense_layer(x, network.biases[0, UPDATE], readout, network.readout_transpose)
    if partition.computes_energy:
        for row in range(start, min(stop, len(partition.energies) * network.bead_count)):
            partition.energies[row // network.bead_count] += buffers.outputs[row - start]
