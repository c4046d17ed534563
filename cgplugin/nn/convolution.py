"""SchNet's sum over pairs in one pass, for training on the CPU.

Force matching differentiates twice. The gradients of these two operations consist of the same two
operations, so they support derivatives of any order.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgplugin.jit.compiler import entry_point


@entry_point
def _add_messages(
    out: np.ndarray, pairs: np.ndarray, filters: np.ndarray, sources: np.ndarray
) -> None:
    for pair in range(len(filters)):
        weights = filters[pair]
        for direction in range(2):
            target, source = out[pairs[direction, pair]], sources[pairs[1 - direction, pair]]
            for column in range(len(weights)):
                target[column] += weights[column] * source[column]


@entry_point
def _multiply_pairs(
    out: np.ndarray, pairs: np.ndarray, left: np.ndarray, right: np.ndarray
) -> None:
    for pair in range(len(out)):
        i, j, products = pairs[0, pair], pairs[1, pair], out[pair]
        a, b, c, d = left[i], right[j], left[j], right[i]
        for column in range(len(products)):
            products[column] = a[column] * b[column] + c[column] * d[column]


def _run_kernel(kernel: Any, out: Tensor, *inputs: Tensor) -> Tensor:
    kernel(*(tensor.detach().contiguous().flatten(1).numpy() for tensor in (out, *inputs)))
    return out


class Convolution(torch.autograd.Function):
    """out[i] = Σ_j filters[ij] ⊙ sources[j], over `pairs` (2, P) in both directions."""

    @staticmethod
    def forward(context: Any, pairs: Tensor, filters: Tensor, sources: Tensor) -> Tensor:
        """Return the messages, which have the shape of `sources`."""
        context.save_for_backward(pairs, filters, sources)
        return _run_kernel(_add_messages, sources.new_zeros(sources.shape), pairs, filters, sources)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[None, Tensor, Tensor]:
        """Return the gradients with respect to `filters` and `sources`."""
        pairs, filters, sources = context.saved_tensors
        grad_filters = _PairProducts.apply(pairs, grad_output, sources)
        return None, grad_filters, Convolution.apply(pairs, filters, grad_output)


class _PairProducts(torch.autograd.Function):
    """out[ij] = left[i] ⊙ right[j] + left[j] ⊙ right[i]."""

    @staticmethod
    def forward(context: Any, pairs: Tensor, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(pairs, left, right)
        out = left.new_empty((pairs.shape[1], *left.shape[1:]))
        return _run_kernel(_multiply_pairs, out, pairs, left, right)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[None, Tensor, Tensor]:
        pairs, left, right = context.saved_tensors
        grad_left = Convolution.apply(pairs, grad_output, right)
        return None, grad_left, Convolution.apply(pairs, grad_output, left)
