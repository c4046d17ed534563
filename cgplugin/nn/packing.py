"""The weights of a SchNet in the kernels' memory layout. This module does not import torch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cgplugin.errors import InputError
from cgplugin.jit.simd import LANES, allocate_aligned
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.splines import tabulate_hermite

FORCE_TOLERANCE = 2e-5  # relative to the largest filter derivative; the force error is smaller
_INTERVAL_COUNTS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
Weights = Mapping[str, np.ndarray]


class PackedInteractions(NamedTuple):
    """L interaction blocks with F features, where F is zero-padded to a multiple of LANES."""

    filters: np.ndarray  # (L, intervals, 4, F)
    matrices: np.ndarray  # (L, 6, F / LANES, F, LANES)
    biases: np.ndarray  # (L, 3, 1, F); the UPDATE bias is zero, as it is folded into later layers


def pack_interactions(
    architecture: Architecture, weights: Weights, tolerance: float = FORCE_TOLERANCE
) -> tuple[PackedInteractions, np.ndarray]:
    """Return the packed interactions, and a bias (features,) to add to their final features.

    `tolerance` is that of `tabulate_filters`.
    """
    weights = {name: array.astype(float) for name, array in weights.items()}
    matrices, biases = [], []
    output_bias = np.zeros(architecture.features)  # the sum of the UPDATE biases so far
    for layer in range(architecture.interactions):
        prefix = f"representation.interactions.{layer}"
        stack = [weights[f"{prefix}.{name}.weight"] for name in ("in2f", "f2out.0", "f2out.1")]
        matrices.append([pack_panels(m.T) for m in stack] + [pack_panels(m) for m in stack])
        hidden_bias = weights[f"{prefix}.f2out.0.bias"]
        biases.append([[stack[0] @ output_bias], [hidden_bias], [0 * output_bias]])
        output_bias = output_bias + weights[f"{prefix}.f2out.1.bias"]
    filters = pad_to_lanes(tabulate_filters(architecture, weights, tolerance))
    return PackedInteractions(filters, pad_to_lanes(matrices), pad_to_lanes(biases)), output_bias


def pack_embedding(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """Return the initial features and the first interaction's sources, each (types, F)."""
    embedding = weights["representation.embedding.weight"].astype(float)
    in2f = weights["representation.interactions.0.in2f.weight"]
    return pad_to_lanes(embedding), pad_to_lanes(np.einsum("ti,oi->to", embedding, in2f))


def pad_to_lanes(values: np.ndarray | list) -> np.ndarray:
    """Return an aligned float32 copy whose last axis is zero-padded to a multiple of LANES."""
    array = np.asarray(values)
    padded = allocate_aligned((*array.shape[:-1], -(-array.shape[-1] // LANES) * LANES))
    padded[..., : array.shape[-1]] = array
    return padded


def pack_panels(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` (depth, columns) as (columns / LANES, depth, LANES), for sequential reads."""
    matrix = pad_to_lanes(pad_to_lanes(matrix.T).T)
    return pad_to_lanes(matrix.reshape(len(matrix), -1, LANES).swapaxes(0, 1))


def tabulate_filters(
    architecture: Architecture, weights: Weights, tolerance: float = FORCE_TOLERANCE
) -> np.ndarray:
    """Return the smallest spline table (L, intervals, 4, F) of the filters that meets `tolerance`.

    `tolerance` bounds the error of the filters' derivatives, relative to their largest magnitude.
    """
    cutoff, gaussian_count = architecture.cutoff, architecture.gaussians

    def apply_linear(x: np.ndarray, layer: int, index: int) -> np.ndarray:
        name = f"representation.interactions.{layer}.filter_network.{index}"
        # `@` would start BLAS threads, whose busy waiting then competes with the kernels.
        product = np.einsum("pi,oi->po", x, weights[f"{name}.weight"].astype(float))
        return product + weights[f"{name}.bias"]

    def compute_filters(distances: np.ndarray) -> np.ndarray:
        """Return the filters (P, L, F) of all interactions, including the cosine cutoff."""
        fraction = distances[:, None] / cutoff
        basis = np.exp(-0.5 * (fraction * (gaussian_count - 1) - np.arange(gaussian_count)) ** 2)
        layers = [
            apply_linear(np.logaddexp(0, apply_linear(basis, layer, 0)) - np.log(2), layer, 1)
            for layer in range(architecture.interactions)
        ]
        return np.stack(layers, 1) * np.cos(np.pi * fraction / 2)[..., None] ** 2

    t = 0.5 - 0.5 / np.sqrt(3)  # where the derivative of a Hermite cubic has its largest error
    for interval_count in _INTERVAL_COUNTS:
        shift = t * (cutoff / interval_count)
        table = tabulate_hermite(compute_filters, 0, cutoff, interval_count)
        exact = tabulate_hermite(compute_filters, shift, cutoff + shift, interval_count)[:, 1]
        derivatives = table[:, 1] + t * (2 * table[:, 2] + 3 * t * table[:, 3])
        if np.abs(derivatives - exact).max() <= tolerance * np.abs(exact).max():
            return table.transpose(2, 0, 1, 3)
    raise InputError(
        f"the network's filters are not finite and smooth: {_INTERVAL_COUNTS[-1]} spline intervals "
        f"do not give a relative error of {tolerance:g}; train the model again"
    )
