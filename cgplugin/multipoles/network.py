"""The equivariant network, with one implementation for NumPy and torch.

`ops` is the module `engine.operations` or `torch_operations`, and arrays have the matching type.
Each atom carries scalars, shape (atoms, features), and tensors of orders 1 to 3, shape (rows,
atoms, channels), in the layout of `engine.couplings`. The names of the weights are stored in files.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from cgplugin.multipoles import tensors
from cgplugin.multipoles.architectures import EquivariantArchitecture
from cgplugin.multipoles.engine import couplings
from cgplugin.multipoles.graph import Graph

Array = Any
Weights = Mapping[str, Array]

MAX_ATOMIC_NUMBER = 54
_INTERVAL_COUNT = 14  # of the filters' splines, which are evenly spaced in log r
_MIN_DISTANCE = 0.4  # Å; closer atoms are rejected earlier as an overlap
_TRIAL_COUNT = 8  # sets of trial charges in each layer
_SOFTPLUS_BETA = 500.0  # per e, for the softplus that keeps hydrogen charges positive


@cache
def build_constants() -> dict[str, np.ndarray]:
    """Return the untrained arrays that `forward` expects among its weights."""
    packed = np.zeros((len(couplings.DIRECTION_ORDERS), tensors.WIDTH))
    harmonics = packed.copy()
    for order, columns in enumerate(tensors.COLUMNS):
        rows = order == couplings.DIRECTION_ORDERS
        packed[rows, columns] = basis = tensors.pack(tensors.build_traceless_basis(order))
        # The last column is the value on the z axis. This gives each harmonic a mean square of 1.
        scale = math.sqrt(2 * order + 1) / np.linalg.norm(basis[:, -1])
        harmonics[rows, columns] = scale * basis * tensors.get_multiplicities(order)
    # The three factors of each monomial, as indices into (x, y, z, 1).
    factors = [["xyz1".index(axis) for axis in name.ljust(3, "1")] for name in tensors.COMPONENTS]
    return {
        "factors": np.array(factors).T.copy(),
        "harmonics": harmonics.T.astype(np.float32),
        "packing": packed[1:, 1:].astype(np.float32),
        "row_orders": couplings.ROW_ORDERS - 1,
    }


def initialize_weights(architecture: EquivariantArchitecture, seed: int) -> dict[str, np.ndarray]:
    """Return random float32 weights for an untrained network."""
    rng = np.random.default_rng(seed)
    scalar_count, channel_count = architecture.scalar_count, architecture.channel_count
    weights = {
        "embedding": rng.normal(size=(MAX_ATOMIC_NUMBER + 1, scalar_count)),
        "model_labelled": np.zeros(scalar_count),
        "log_scales": np.zeros((MAX_ATOMIC_NUMBER + 1, 3)),
    }

    def add_dense(name: str, input_count: int, output_count: int, gain: float = 1.0) -> None:
        weights[name] = rng.normal(0, gain / math.sqrt(input_count), (input_count, output_count))
        weights[f"{name}_bias"] = np.zeros(output_count)

    knots = np.linspace(0, 1, _INTERVAL_COUNT + 3)
    gaussians = np.exp(-0.5 * ((knots[:, None] - knots[::2]) / 0.12) ** 2)
    filter_shape = gaussians.shape[1], couplings.MESSAGE_PATH_COUNT * channel_count
    invariant_count = (couplings.RECEIVED_SCALAR_COUNT + 3) * channel_count + _TRIAL_COUNT
    update_count = scalar_count + couplings.PRODUCT_PATH_COUNT * channel_count
    mixing_shape = 3, channel_count, channel_count
    for layer in range(architecture.layer_count):
        add_dense(f"{layer}_send", scalar_count, couplings.SENT_SCALAR_COUNT * channel_count)
        add_dense(f"{layer}_trial", scalar_count, 2 * _TRIAL_COUNT, 0.1)
        add_dense(f"{layer}_hidden", scalar_count + invariant_count, architecture.hidden_width)
        add_dense(f"{layer}_update", architecture.hidden_width, update_count, 0.5)
        weights[f"{layer}_filters"] = gaussians @ rng.normal(0, 0.6, filter_shape)
        for name in ("gather", "mix"):
            weights[f"{layer}_{name}"] = rng.normal(0, channel_count**-0.5, mixing_shape)
    add_dense("readout", scalar_count, architecture.hidden_width)
    add_dense("output", architecture.hidden_width, 2 + 3 * channel_count, 0.1)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def forward(
    ops: Any,
    architecture: EquivariantArchitecture,
    weights: Weights,
    graph: Graph,
    model_labeled: Array = 0.0,
) -> Array:
    """Return the packed moments of the atoms of `graph`, shape (N, 20), in e·Åⁿ.

    `weights` includes the arrays of `build_constants`. Where `model_labeled` (N, 1) is 1, the last
    layer imitates the model that produced such labels, so that its bias is not learned as DFT.
    """
    xp = ops.xp
    pair_arrays = graph.pairs, *_featurize_pairs(ops, weights, graph.offsets, architecture.cutoff)
    scalars = weights["embedding"][graph.numbers]
    shape = len(couplings.ROW_ORDERS), len(scalars), architecture.channel_count
    features = xp.zeros(shape, dtype=scalars.dtype, device=scalars.device)
    for layer in range(architecture.layer_count):
        if layer == architecture.layer_count - 1:
            scalars = scalars + model_labeled * weights["model_labelled"]
        scalars, features = _apply_layer(ops, weights, layer, graph, pair_arrays, scalars, features)

    hidden = ops.silu(_apply_dense(ops, weights, "readout", _normalize_scalars(ops, scalars)))
    charges, softness, gates = ops.split(_apply_dense(ops, weights, "output", hidden), [1, 2], 1)
    scales = xp.exp(weights["log_scales"][graph.numbers] - 5.0)
    gates = _reshape_to_rows(gates, architecture.channel_count) * scales.T[..., None]
    moments = xp.linalg.vecdot(features, gates[weights["row_orders"]]).T @ weights["packing"]
    charges = _constrain_charges(ops, graph, 0.3 * charges, softness)
    return xp.concatenate([charges, moments], axis=1)


def _featurize_pairs(ops: Any, weights: Weights, offsets: Array, cutoff: float) -> Array:
    """Return each pair's spline coordinate, and its spherical harmonics times a cosine cutoff."""
    xp = ops.xp
    distances = xp.sqrt((offsets * offsets).sum(0))
    intervals_per_log = _INTERVAL_COUNT / math.log(cutoff / _MIN_DISTANCE)
    coordinates = xp.log(distances / _MIN_DISTANCE) * intervals_per_log
    axes = xp.concatenate([offsets, distances[None]]) / distances
    envelope = 0.2 * xp.cos(xp.clip(distances / cutoff, 0, 1) * (math.pi / 2)) ** 2
    first, second, third = weights["factors"]
    monomials = (axes * envelope)[first] * axes[second] * axes[third]
    harmonics = ops.apply_affine(monomials.T, weights["harmonics"], 0 * weights["harmonics"][0])
    return xp.clip(coordinates, 0, _INTERVAL_COUNT - 1e-4), harmonics


def _apply_layer(
    ops: Any,
    weights: Weights,
    layer: int,
    graph: Graph,
    pair_arrays: tuple[Array, ...],
    scalars: Array,
    features: Array,
) -> tuple[Array, Array]:
    """Return the scalars and the tensor features after one round of message passing."""
    xp, channel_count, orders = ops.xp, features.shape[2], weights["row_orders"]
    inputs = _normalize_scalars(ops, scalars)
    sent = _reshape_to_rows(_apply_dense(ops, weights, f"{layer}_send", inputs), channel_count)
    sent = xp.concatenate([sent, features[: couplings.SENT_TENSOR_ROW_COUNT]])
    filters = weights[f"{layer}_filters"].reshape(-1, couplings.MESSAGE_PATH_COUNT, channel_count)
    received = ops.convolve(sent, filters, *pair_arrays)
    received_scalars, received_tensors = ops.split(received, [couplings.RECEIVED_SCALAR_COUNT])

    features = features + ops.mix_rows(received_tensors, weights[f"{layer}_gather"], orders)
    features = features * (1 + ops.compute_mean_square(features)) ** -0.5  # bounds the products
    mixed = ops.mix_rows(features, weights[f"{layer}_mix"], orders)
    invariants = [part.sum(0) * len(part) ** -0.5 for part in ops.split(features * mixed, [3, 8])]

    # The residuals of a few sets of trial charges inform each atom about its whole fragment.
    trials = _apply_dense(ops, weights, f"{layer}_trial", inputs)
    charges, softness = ops.split(trials, [_TRIAL_COUNT], 1)
    residuals = _distribute_charge_residual(ops, graph, 0.1 * charges, _exponentiate(xp, softness))
    inputs = xp.concatenate([inputs, *received_scalars, *invariants, 5 * residuals], axis=1)
    hidden = ops.silu(_apply_dense(ops, weights, f"{layer}_hidden", inputs))
    outputs = _apply_dense(ops, weights, f"{layer}_update", hidden)
    update, gates = ops.split(outputs, [scalars.shape[1]], 1)
    gates = _reshape_to_rows(gates, channel_count)
    return scalars + update, features + ops.multiply(features, mixed, gates)


def _constrain_charges(ops: Any, graph: Graph, charges: Array, softness: Array) -> Array:
    """Apply PIL-Net's constraints: exact fragment charges, and positive hydrogens.

    Hydrogens are unconstrained in ions, where DFT makes some of them negative.
    """
    xp = ops.xp
    positive = (graph.numbers[:, None] == 1) & (graph.fragment_charges == 0)
    charges = xp.where(positive, ops.softplus(_SOFTPLUS_BETA * charges) / _SOFTPLUS_BETA, charges)
    weights = xp.where(positive, 1e-12, _exponentiate(xp, softness))
    return charges + _distribute_charge_residual(ops, graph, charges, weights)


def _distribute_charge_residual(ops: Any, graph: Graph, charges: Array, weights: Array) -> Array:
    """Return corrections, proportional to `weights`, that give each fragment its exact charge."""
    residuals = graph.fragment_charges - ops.sum_over_fragments(charges, graph.fragments)
    return residuals * (weights / ops.sum_over_fragments(weights, graph.fragments))


def _exponentiate(xp: Any, x: Array) -> Array:
    """Return exp(x), with the exponent smoothly limited to ±5."""
    return xp.exp(5 * xp.tanh(x / 5))


def _apply_dense(ops: Any, weights: Weights, name: str, x: Array) -> Array:
    return ops.apply_affine(x, weights[name], weights[f"{name}_bias"])


def _normalize_scalars(ops: Any, scalars: Array) -> Array:
    return scalars * (1e-2 + ops.compute_mean_square(scalars[None])) ** -0.5


def _reshape_to_rows(columns: Array, channel_count: int) -> Array:
    return columns.reshape(len(columns), -1, channel_count).swapaxes(0, 1)
