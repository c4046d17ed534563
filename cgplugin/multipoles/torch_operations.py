"""The torch implementation of `engine.operations`, which documents the shapes.

Training and forces in float32 on the CPU call the compiled kernels. All else runs in plain torch.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cgplugin.multipoles.engine import couplings, kernels

xp = torch
silu, softplus = functional.silu, functional.softplus


def split(x: Tensor, starts: Sequence[int], axis: int = 0) -> Sequence[Tensor]:
    """Return the sections of `x` that begin at 0 and at each of `starts`."""
    return x.split(np.diff([0, *starts, x.shape[axis]]).tolist(), axis)


def apply_affine(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    """Return `x @ matrix + bias`."""
    return torch.addmm(bias, x, matrix)


def mix_rows(features: Tensor, matrices: Tensor, orders: Tensor) -> Tensor:
    """Return each row of `features` times the channel-mixing matrix of the row's order."""
    return features @ matrices[orders]


def compute_mean_square(features: Tensor) -> Tensor:
    """Return each atom's mean square over rows and channels, shape (N, 1)."""
    return torch.linalg.vecdot(features, features).mean(0)[:, None] / features.shape[2]


def sum_over_fragments(values: Tensor, fragments: Tensor) -> Tensor:
    """Return, for each atom, the sum of `values` (N, K) over the atom's fragment."""
    return torch.zeros_like(values).index_add(0, fragments, values).index_select(0, fragments)


def convolve(*inputs: Tensor) -> Tensor:
    """Return the result of `convolve_in_torch`, from the compiled kernel where it applies."""
    return (_Convolve.apply if _is_cpu_float32(inputs[0]) else convolve_in_torch)(*inputs)


def multiply(*inputs: Tensor) -> Tensor:
    """Return the result of `multiply_in_torch`, from the compiled kernel where it applies."""
    return (_Multiply.apply if _is_cpu_float32(inputs[0]) else multiply_in_torch)(*inputs)


def convolve_in_torch(
    sent: Tensor, filters: Tensor, pairs: Tensor, coordinates: Tensor, harmonics: Tensor
) -> Tensor:
    """Return the sum of the messages that each atom receives."""
    knots = torch.arange(len(filters), device=coordinates.device)
    knot_distances = (coordinates[:, None] + 1 - knots).abs()
    basis = ((2 - knot_distances).relu() ** 3 - 4 * (1 - knot_distances).relu() ** 3) / 6
    rows, paths, table = _build_message_table()
    weights = (basis @ filters[:, paths].flatten(1)).unflatten(1, (len(paths), -1))
    coupling, sent_by_atom = harmonics.new_tensor(table), sent[rows].transpose(0, 1).contiguous()
    parity = harmonics.new_tensor((-1.0) ** couplings.DIRECTION_ORDERS)
    received = sent.new_zeros((sent.shape[1], couplings.RECEIVED_ROW_COUNT, sent.shape[2]))
    for edges, edge_harmonics in ((pairs, harmonics), (pairs.flip(0), harmonics * parity)):
        matrices = torch.tensordot(edge_harmonics, coupling, 1)
        messages = matrices @ (sent_by_atom.index_select(0, edges[1]) * weights)
        received = received.index_add(0, edges[0], messages)
    return received.transpose(0, 1)


@cache
def _build_message_table() -> tuple[list[int], list[int], np.ndarray]:
    """Return the sent row and the path of each distinct product, and the coupling coefficients.

    The coefficients have the shape (harmonics, received rows, products).
    """
    products = sorted({(p, r) for _, _, p, _, r in couplings.MESSAGE_TERMS})
    table = np.zeros((len(couplings.DIRECTION_ORDERS), couplings.RECEIVED_ROW_COUNT, len(products)))
    for coefficient, k, p, q, r in couplings.MESSAGE_TERMS:
        table[q, k, products.index((p, r))] = coefficient
    return [p for p, _ in products], [r for _, r in products], table


def multiply_in_torch(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted tensor product of each atom's `x` and `y`."""
    x = torch.cat([x, torch.ones_like(x[:1])])  # row -1 is the constant of order 0
    coefficients, k, p, q, r = map(list, zip(*couplings.PRODUCT_TERMS, strict=True))
    products = x.new_tensor(coefficients)[:, None, None] * x[p] * y[q] * weights[r]
    return y.new_zeros(y.shape).index_add(0, torch.tensor(k, device=x.device), products)


def _is_cpu_float32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


def _to_numpy(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().numpy() for tensor in tensors]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        context.save_for_backward(*inputs)
        received = inputs[0].new_zeros((couplings.RECEIVED_ROW_COUNT, *inputs[0].shape[1:]))
        kernels.convolve(*_to_numpy(received, *inputs), kernels.allocate_scratch())
        return received

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        sent, filters, _, coordinates, harmonics = inputs = context.saved_tensors
        _, needs_filters, _, needs_geometry, _ = context.needs_input_grad
        filters = filters if needs_filters else filters[:0]
        coordinates = coordinates if needs_geometry else coordinates[:0]
        gradients = [torch.zeros_like(tensor) for tensor in (sent, filters, coordinates, harmonics)]
        arrays = _to_numpy(*gradients, grad_out.contiguous(), *inputs)
        kernels.convolve_backward(*arrays, kernels.allocate_scratch())
        grad_geometry = gradients[2:] if needs_geometry else (None, None)
        return gradients[0], gradients[1] if needs_filters else None, None, *grad_geometry


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        context.save_for_backward(*inputs)
        out = torch.zeros_like(inputs[0])
        kernels.multiply(*_to_numpy(out, *inputs))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        inputs = context.saved_tensors
        gradients = tuple(torch.zeros_like(tensor) for tensor in inputs)
        kernels.multiply_backward(*_to_numpy(*gradients, grad_out.contiguous(), *inputs))
        return gradients
