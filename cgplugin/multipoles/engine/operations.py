"""The NumPy implementation of the operations that `network` needs beyond array arithmetic.

`torch_operations` is the second implementation. Features have the shape (rows, atoms, channels).
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cgplugin.jit.simd import LANES, TILE_ROWS, allocate_aligned
from cgplugin.multipoles.engine import kernels
from cgplugin.multipoles.engine.couplings import RECEIVED_ROW_COUNT

xp = np


def split(x: np.ndarray, starts: Sequence[int], axis: int = 0) -> list[np.ndarray]:
    """Return the same views as `np.split`, which is several times slower."""
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in pairwise([0, *starts, None])]


def apply_affine(x: np.ndarray, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return `x @ matrix + bias`."""
    if len(x) < TILE_ROWS:
        return x @ matrix + bias
    if padding := -len(bias) % LANES:
        padded = np.hstack([matrix, np.zeros((len(matrix), padding), matrix.dtype)])
        return apply_affine(x, padded, np.resize(bias, len(bias) + padding))[:, :-padding]
    out = np.empty((len(x), len(bias)), np.float32)
    kernels.apply_affine(out, bias[None], np.ascontiguousarray(x), _pack_panels(matrix))
    return out


def mix_rows(features: np.ndarray, matrices: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Return each row of `features` times the channel-mixing matrix of the row's order."""
    if features.shape[1] < TILE_ROWS:
        return features @ matrices[orders]
    out, bias = np.empty(features.shape, np.float32), np.zeros((1, features.shape[2]), np.float32)
    kernels.mix_rows(out, bias, np.ascontiguousarray(features), _pack_panels(matrices), orders)
    return out


def _pack_panels(matrix: np.ndarray) -> np.ndarray:
    columns = matrix.reshape(*matrix.shape[:-1], -1, LANES).swapaxes(-2, -3)
    return allocate_aligned(columns.shape, columns)


def silu(x: np.ndarray) -> np.ndarray:
    """Return x · sigmoid(x)."""
    half = 0.5 * x
    return half + half * np.tanh(half)


def softplus(x: np.ndarray) -> np.ndarray:
    """Return log(1 + exp(x))."""
    return np.logaddexp(0, x)


def compute_mean_square(features: np.ndarray) -> np.ndarray:
    """Return each atom's mean square over rows and channels, shape (N, 1)."""
    return np.einsum("rac,rac->a", features, features)[:, None] / features[:, 0].size


def sum_over_fragments(values: np.ndarray, fragments: np.ndarray) -> np.ndarray:
    """Return, for each atom, the sum of `values` (N, K) over the atom's fragment."""
    sums = np.column_stack([np.bincount(fragments, column) for column in values.T])
    return sums.astype(values.dtype)[fragments]


def convolve(sent: np.ndarray, filters: np.ndarray, *pair_arrays: np.ndarray) -> np.ndarray:
    """Return the sum of the messages that each atom receives.

    `pair_arrays` are the pairs (2, P), their spline coordinates (P,) and their harmonics (P, 16).
    """
    received = allocate_aligned((RECEIVED_ROW_COUNT, *sent.shape[1:]))
    sent, filters = allocate_aligned(sent.shape, sent), allocate_aligned(filters.shape, filters)
    kernels.convolve(received, sent, filters, *pair_arrays, kernels.allocate_scratch())
    return received


def multiply(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted tensor product of each atom's `x` and `y`."""
    out = allocate_aligned(x.shape)
    kernels.multiply(out, *map(np.ascontiguousarray, (x, y, weights)))
    return out
