"""The features of a SchNet from the compiled kernels, without gradients."""

import numpy as np

from cgplugin.jit.compiler import entry_point
from cgplugin.jit.dense import apply_dense_layer
from cgplugin.jit.interaction import (
    CHUNK_ROWS,
    IN2F,
    compute_messages,
    locate_intervals,
    update_features,
)
from cgplugin.jit.simd import TILE_ROWS, allocate_aligned
from cgplugin.nn.architecture import Architecture
from cgplugin.nn.packing import PackedInteractions, Weights, pack_embedding, pack_interactions

_FILTER_TOLERANCE = 1e-3  # of the filters' derivatives; their values are 100 times more accurate


class FeatureEvaluator:
    """`SchNet.forward` on NumPy arrays. An instance reuses its buffers, so it serves one thread."""

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self._cutoff = architecture.cutoff
        self._interactions, bias = pack_interactions(architecture, weights, _FILTER_TOLERANCE)
        self._output_bias, self._embedding = bias.astype(np.float32), pack_embedding(weights)
        self._width = self._interactions.filters.shape[-1]
        self._chunk_buffers = allocate_aligned((2, CHUNK_ROWS, self._width))
        self._row_buffers = allocate_aligned((3, 0, 0))

    def __call__(self, types: np.ndarray, pairs: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return features (N, F) from `types` (N,), `pairs` (2, P) and `distances` (P,) in Å."""
        particle_count, row_count = len(types), -(-len(types) // TILE_ROWS) * TILE_ROWS
        if row_count > self._row_buffers.shape[1]:
            self._row_buffers = allocate_aligned((3, row_count, self._width))
        features, sources, messages = (array[:row_count] for array in self._row_buffers)
        types = np.pad(types, (0, row_count - particle_count))
        for rows, rows_by_type in zip((features, sources), self._embedding, strict=True):
            rows_by_type.take(types, axis=0, out=rows, mode="clip")
        is_within_cutoff = distances < self._cutoff
        geometry = distances[is_within_cutoff, None].astype(float)
        pair_rows = np.empty((len(geometry), 3), np.int32)
        pair_rows[:, :2] = pairs.compress(is_within_cutoff, axis=1).T
        buffers = features, sources, messages, self._chunk_buffers
        _apply_interactions(self._interactions, self._cutoff, pair_rows, geometry, *buffers)
        return features[:particle_count, : len(self._output_bias)] + self._output_bias


@entry_point
def _apply_interactions(
    network: PackedInteractions,
    cutoff: float,
    pairs: np.ndarray,
    geometry: np.ndarray,
    features: np.ndarray,
    sources: np.ndarray,
    messages: np.ndarray,
    chunk_buffers: np.ndarray,
) -> None:
    layer_count, interval_count = network.filters.shape[:2]
    locate_intervals(pairs, geometry, interval_count / cutoff, interval_count - 1)
    for layer in range(layer_count):
        table = network.filters[layer]
        compute_messages(table, pairs, geometry, sources, messages, 0, len(features))
        matrices, biases = network.matrices[layer], network.biases[layer]
        for start in range(0, len(features), CHUNK_ROWS):
            stop = min(start + CHUNK_ROWS, len(features))
            x, hidden = features[start:stop], chunk_buffers[0][: stop - start]
            update_features(matrices, biases, messages[start:stop], x, hidden, chunk_buffers[1])
            if layer + 1 < layer_count:
                bias, matrix = network.biases[layer + 1, IN2F], network.matrices[layer + 1, IN2F]
                apply_dense_layer(sources[start:stop], bias, x, matrix)
