"""Compiled kernels for the two sparse products of `couplings`, their gradients, and dense layers.

Features are float32 arrays of shape (rows, atoms, channels), and filters have the shape (knots,
paths, channels). The channel count is a multiple of `LANES`. Each pair is listed once and passes a
message in both directions. `scratch` comes from `allocate_scratch`.
"""

import numpy as np

from cgplugin.jit.compiler import entry_point, inlined
from cgplugin.jit.dense import apply_dense_layer
from cgplugin.jit.simd import (
    LANES,
    allocate_aligned,
    broadcast_scalar,
    build_sparse_product,
    load,
    store,
    sum_lanes,
)
from cgplugin.multipoles.engine.couplings import (
    DIRECTION_ORDERS,
    MESSAGE_PATH_COUNT,
    MESSAGE_TERMS,
    PRODUCT_TERMS,
    differentiate_terms,
)

Array = np.ndarray

_add_message = build_sparse_product(MESSAGE_TERMS)
_add_grad_sent, _add_grad_direction, _add_grad_filter = (
    build_sparse_product(differentiate_terms(MESSAGE_TERMS, operand)) for operand in (1, 2, 3)
)
_add_product = build_sparse_product(PRODUCT_TERMS)
_add_grad_x, _add_grad_y, _add_grad_weight = (
    build_sparse_product(differentiate_terms(PRODUCT_TERMS, operand)) for operand in (1, 2, 3)
)
_PARITY = (-1.0) ** DIRECTION_ORDERS.astype(np.float32)
_HARMONIC_COUNT = len(DIRECTION_ORDERS)
# The columns of `scratch` hold the harmonics of a pair's two directions, their gradients, the
# filters and their gradients. Each column is one vector wide.
_STRIDE = 6 * LANES
_FORWARD, _REVERSE, _GRAD_FORWARD, _GRAD_REVERSE, _FILTER, _GRAD_FILTER = range(0, _STRIDE, LANES)


def allocate_scratch() -> Array:
    """Return the work array of one call of `convolve` or `convolve_backward`."""
    return allocate_aligned((max(_HARMONIC_COUNT, MESSAGE_PATH_COUNT), _STRIDE))


@inlined
def _evaluate_basis(coordinate: float) -> tuple[int, tuple[float, float, float, float]]:
    """Return the first of the 4 cubic B-splines that cover `coordinate`, and their values."""
    knot = int(coordinate)
    t = coordinate - knot
    s = 1 - t
    return knot, (s**3 / 6, t * t * (t / 2 - 1) + 2 / 3, s * s * (s / 2 - 1) + 2 / 3, t**3 / 6)


@inlined
def _differentiate_basis(coordinate: float) -> tuple[float, float, float, float]:
    t = coordinate - int(coordinate)
    s = 1 - t
    return -s * s / 2, t * (1.5 * t - 2), s * (2 - 1.5 * s), t * t / 2


@inlined
def _clear_column(scratch: Array, column: int, row_count: int) -> None:
    for row in range(row_count):
        store(scratch, row * _STRIDE + column, broadcast_scalar(0.0))


@inlined
def _broadcast_harmonics(scratch: Array, harmonics: Array, pair: int) -> None:
    for row in range(_HARMONIC_COUNT):
        value = harmonics[pair, row]
        store(scratch, row * _STRIDE + _FORWARD, broadcast_scalar(value))
        store(scratch, row * _STRIDE + _REVERSE, broadcast_scalar(value * _PARITY[row]))


@inlined
def _interpolate_filters(
    scratch: Array, filters: Array, knot: int, basis: tuple, channel: int
) -> None:
    channel_count = filters.shape[2]
    knot_stride = MESSAGE_PATH_COUNT * channel_count
    for path in range(MESSAGE_PATH_COUNT):
        offset = knot * knot_stride + path * channel_count + channel
        value = load(filters, offset) * basis[0]
        for n in range(1, 4):
            value = value + load(filters, offset + n * knot_stride) * basis[n]
        store(scratch, path * _STRIDE + _FILTER, value)


@inlined
def _add_grad_knots(
    grad_filters: Array, scratch: Array, knot: int, basis: tuple, channel: int
) -> None:
    for path in range(MESSAGE_PATH_COUNT):
        gradient = load(scratch, path * _STRIDE + _GRAD_FILTER)
        for n in range(4):
            offset = ((knot + n) * MESSAGE_PATH_COUNT + path) * grad_filters.shape[2] + channel
            store(grad_filters, offset, load(grad_filters, offset) + gradient * basis[n])


@entry_point
def convolve(
    received: Array,
    sent: Array,
    filters: Array,
    pairs: Array,
    coordinates: Array,
    harmonics: Array,
    scratch: Array,
) -> None:
    """Add the messages of `pairs` (2, P) to `received`.

    `coordinates` (P,) are the pairs' spline coordinates, and `harmonics` has the shape (P, 16).
    """
    stride = sent.shape[2]
    for pair in range(len(coordinates)):
        knot, basis = _evaluate_basis(coordinates[pair])
        _broadcast_harmonics(scratch, harmonics, pair)
        for channel in range(0, stride, LANES):
            i, j = pairs[0, pair] * stride + channel, pairs[1, pair] * stride + channel
            _interpolate_filters(scratch, filters, knot, basis, channel)
            _add_message(received, i, sent, j, scratch, _FORWARD, scratch, _FILTER)
            _add_message(received, j, sent, i, scratch, _REVERSE, scratch, _FILTER)


@entry_point
def convolve_backward(
    grad_sent: Array,
    grad_filters: Array,
    grad_coordinates: Array,
    grad_harmonics: Array,
    grad_out: Array,
    sent: Array,
    filters: Array,
    pairs: Array,
    coordinates: Array,
    harmonics: Array,
    scratch: Array,
) -> None:
    """Add the gradients of `convolve` to the first four arrays.

    An empty `grad_coordinates` skips both geometric gradients, as in training. An empty
    `grad_filters` skips that gradient, as for forces.
    """
    stride = sent.shape[2]
    for pair in range(len(coordinates)):
        knot, basis = _evaluate_basis(coordinates[pair])
        _broadcast_harmonics(scratch, harmonics, pair)
        _clear_column(scratch, _GRAD_FORWARD, _HARMONIC_COUNT)
        _clear_column(scratch, _GRAD_REVERSE, _HARMONIC_COUNT)
        grad_coordinate = broadcast_scalar(0.0)
        for channel in range(0, stride, LANES):
            i, j = pairs[0, pair] * stride + channel, pairs[1, pair] * stride + channel
            _interpolate_filters(scratch, filters, knot, basis, channel)
            _clear_column(scratch, _GRAD_FILTER, MESSAGE_PATH_COUNT)
            for dst, src, column in ((i, j, _FORWARD), (j, i, _REVERSE)):
                _add_grad_sent(grad_sent, src, grad_out, dst, scratch, column, scratch, _FILTER)
                _add_grad_filter(scratch, _GRAD_FILTER, sent, src, scratch, column, grad_out, dst)
                if len(grad_coordinates):
                    out = column + _GRAD_FORWARD
                    _add_grad_direction(scratch, out, sent, src, grad_out, dst, scratch, _FILTER)
            if len(grad_filters):
                _add_grad_knots(grad_filters, scratch, knot, basis, channel)
            if len(grad_coordinates):
                derivatives = _differentiate_basis(coordinates[pair])
                _interpolate_filters(scratch, filters, knot, derivatives, channel)
                for row in range(0, MESSAGE_PATH_COUNT * _STRIDE, _STRIDE):
                    slope = load(scratch, row + _FILTER)
                    grad_coordinate = grad_coordinate + slope * load(scratch, row + _GRAD_FILTER)
        if len(grad_coordinates):
            grad_coordinates[pair] += sum_lanes(grad_coordinate)
            for row in range(_HARMONIC_COUNT):
                reverse = load(scratch, row * _STRIDE + _GRAD_REVERSE) * _PARITY[row]
                forward = load(scratch, row * _STRIDE + _GRAD_FORWARD)
                grad_harmonics[pair, row] += sum_lanes(forward + reverse)


@entry_point
def apply_affine(out: Array, bias: Array, inputs: Array, panels: Array) -> None:
    """Set `out` to `inputs` times the matrix that `panels` holds, plus `bias`."""
    apply_dense_layer(out, bias, inputs, panels)


@entry_point
def mix_rows(out: Array, zero_bias: Array, features: Array, panels: Array, orders: Array) -> None:
    """Set each row of `out` to that row of `features` times the matrix of the row's order."""
    for row in range(len(features)):
        apply_dense_layer(out[row], zero_bias, features[row], panels[orders[row]])


@entry_point
def multiply(out: Array, x: Array, y: Array, weights: Array) -> None:
    """Add the weighted tensor product of each atom's `x` and `y` to `out`."""
    for offset in range(0, x.shape[1] * x.shape[2], LANES):
        _add_product(out, offset, x, offset, y, offset, weights, offset)


@entry_point
def multiply_backward(
    grad_x: Array,
    grad_y: Array,
    grad_weights: Array,
    grad_out: Array,
    x: Array,
    y: Array,
    weights: Array,
) -> None:
    """Add the gradients of `multiply` to the first three arrays."""
    for offset in range(0, x.shape[1] * x.shape[2], LANES):
        _add_grad_x(grad_x, offset, grad_out, offset, y, offset, weights, offset)
        _add_grad_y(grad_y, offset, x, offset, grad_out, offset, weights, offset)
        _add_grad_weight(grad_weights, offset, x, offset, y, offset, grad_out, offset)
