"""Elementwise operations on float32 arrays (rows, features), padded to a multiple of LANES."""

import math
from typing import Any

import numpy as np

from cgplugin.jit import simd
from cgplugin.jit.compiler import inlined, kernel
from cgplugin.jit.simd import LANES, load, store

_LN2 = math.log(2)


@inlined
def _compute_decay_and_sigmoid(z: Any) -> tuple[Any, Any]:
    """Return exp(−|z|) and the logistic function of z, to float32 accuracy."""
    power = simd.maximum(simd.copysign(z, -1.0), -30.0) * (1 / _LN2)
    exponent = simd.round_lanes(power)
    x = (power - exponent) * _LN2
    series = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    decay = simd.ldexp(series, exponent)
    return decay, 0.5 + simd.copysign(1 / (1 + decay) - 0.5, z)


@kernel
def apply_shifted_softplus(values: np.ndarray, derivatives: np.ndarray) -> None:
    """Replace `values` by ln(1 + exp(values)) − ln 2, and store the `derivatives`."""
    for index in range(0, values.size, LANES):
        z = load(values, index)
        decay, sigmoid = _compute_decay_and_sigmoid(z)
        s = decay / (2 + decay)  # ln(1 + decay) = 2 artanh(s)
        q = s * s
        logarithm = s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 10))))))
        store(values, index, simd.maximum(z, 0.0) + logarithm - _LN2)
        store(derivatives, index, sigmoid)


@kernel
def apply_silu_readout(hidden: np.ndarray, weights: np.ndarray, outputs: np.ndarray) -> None:
    """Set `outputs = silu(hidden) @ weights`, and replace `hidden` by its gradient."""
    width = len(weights)
    for row in range(len(hidden)):
        output = simd.broadcast_scalar(0.0)
        for column in range(0, width, LANES):
            z, weight = load(hidden, row * width + column), load(weights, column)
            sigmoid = _compute_decay_and_sigmoid(z)[1]
            output = output + weight * z * sigmoid
            store(hidden, row * width + column, weight * sigmoid * (1 + z * (1 - sigmoid)))
        outputs[row] = simd.sum_lanes(output)


@kernel
def multiply_array(values: np.ndarray, factors: np.ndarray) -> None:
    """Multiply `values` by `factors` elementwise, in place."""
    for index in range(0, values.size, LANES):
        store(values, index, load(values, index) * load(factors, index))


@kernel
def copy_array(target: np.ndarray, source: np.ndarray) -> None:
    """Copy `source` into `target`."""
    for index in range(0, target.size, LANES):
        store(target, index, load(source, index))


@kernel
def clear_array(target: np.ndarray) -> None:
    """Set every element of `target` to zero."""
    for index in range(0, target.size, LANES):
        store(target, index, simd.broadcast_scalar(0.0))
