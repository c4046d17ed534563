"""A SchNet interaction with tabulated filters, in the layouts of `nn.packing`.

`pairs` (P, 3) holds two row indices and an interval of the filter table. Column 0 of `geometry`
(P, ≥ 1) holds the coordinate t ∈ [0, 1] within that interval.
"""

from typing import Any

import numpy as np

from cgplugin.jit import layers, simd
from cgplugin.jit.compiler import inlined, kernel
from cgplugin.jit.dense import apply_dense_layer
from cgplugin.jit.simd import LANES, load, store

CHUNK_ROWS = 192  # the activations of this many rows fit in the CPU cache

# Indices along the second axis of `matrices`. Add BACKWARD for the transpose.
IN2F, HIDDEN, UPDATE, BACKWARD = range(4)


@kernel
def update_features(
    matrices: np.ndarray,
    biases: np.ndarray,
    messages: np.ndarray,
    features: np.ndarray,
    hidden: np.ndarray,
    derivatives: np.ndarray,
) -> None:
    """Add the update network's output to `features`, and store its activation's `derivatives`."""
    apply_dense_layer(hidden, biases[HIDDEN], messages, matrices[HIDDEN])
    layers.apply_shifted_softplus(hidden, derivatives)
    apply_dense_layer(features, features, hidden, matrices[UPDATE])


@kernel
def locate_intervals(
    pairs: np.ndarray, geometry: np.ndarray, inverse_spacing: float, last_interval: int
) -> None:
    """Replace each distance in `geometry` by its t, and store its table interval in `pairs`."""
    for pair in range(len(pairs)):
        pairs[pair, 2] = interval = min(int(geometry[pair, 0] * inverse_spacing), last_interval)
        geometry[pair, 0] = geometry[pair, 0] * inverse_spacing - interval


@inlined
def _load_coefficients(table: np.ndarray, index: int) -> tuple[Any, Any, Any, Any]:
    width = table.shape[2]
    constant, linear = load(table, index), load(table, index + width)
    return constant, linear, load(table, index + 2 * width), load(table, index + 3 * width)


@kernel
def compute_messages(
    table: np.ndarray,
    pairs: np.ndarray,
    geometry: np.ndarray,
    sources: np.ndarray,
    out: np.ndarray,
    row_start: int,
    row_stop: int,
) -> None:
    """Set out[i] = Σ_j filter(r_ij) ⊙ sources[j] for `row_start` ≤ i < `row_stop`.

    `table` has the shape (intervals, 4, F). Every pair has i < j, and one of them in that range.
    """
    width = table.shape[2]
    layers.clear_array(out[row_start:row_stop])
    for pair in range(len(pairs)):
        i, j = pairs[pair, 0] * width, pairs[pair, 1] * width
        t, table_offset = simd.broadcast_scalar(geometry[pair, 0]), pairs[pair, 2] * 4 * width
        for column in range(0, width, LANES):
            a, b, c, d = _load_coefficients(table, table_offset + column)
            weight = a + t * (b + t * (c + t * d))
            if i >= row_start * width:
                store(out, i + column, load(out, i + column) + weight * load(sources, j + column))
            if j < row_stop * width:
                store(out, j + column, load(out, j + column) + weight * load(sources, i + column))


@kernel
def add_pair_derivatives(
    table: np.ndarray,
    pairs: np.ndarray,
    geometry: np.ndarray,
    sources: np.ndarray,
    grad_messages: np.ndarray,
    inverse_spacing: float,
) -> None:
    """Add one convolution's contribution to dE/dr, which is column 2 of `geometry`."""
    width = table.shape[2]
    for pair in range(len(pairs)):
        i, j = pairs[pair, 0] * width, pairs[pair, 1] * width
        t, table_offset = simd.broadcast_scalar(geometry[pair, 0]), pairs[pair, 2] * 4 * width
        derivative = simd.broadcast_scalar(0.0)
        for column in range(0, width, LANES):
            _, b, c, d = _load_coefficients(table, table_offset + column)
            j_to_i = load(grad_messages, i + column) * load(sources, j + column)
            grad_filter = j_to_i + load(grad_messages, j + column) * load(sources, i + column)
            derivative = derivative + grad_filter * (b + 2 * t * (c + 1.5 * t * d))
        geometry[pair, 2] += inverse_spacing * simd.sum_lanes(derivative)
